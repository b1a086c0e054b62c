// The panel of a token's alternatives, for a pointer, a finger or the keyboard. The whole text is one tab stop.

import { $, element } from "./dom.js";
import { isFollowing } from "./output.js";
import { indexOf, spanOf } from "./token-text.js";
import { bitsOf, percent, spelling } from "./tokens.js";

const HOVER_MS = 120; // long enough to cross a neighbour on the way to the panel
const MARGIN = 8;
const panel = $("alternatives");
const output = $("output");
let tokens = []; // those in the output box
let onPick = null; // without it the panel is only to be read
let current = null; // the open token's element
let hoverTimer;

/** A line with a name and a value, over a bar that fills `share` of it. With `onclick` it is a button. */
export function bar(name, value, share, onclick) {
  const parts = [element("span", {}, name), element("small", {}, value)];
  const line = element(onclick ? "button" : "div", { className: "bar", onclick }, ...parts);
  line.style.setProperty("--share", share);
  return line;
}

function alternativeLines(index) {
  const token = tokens[index];
  const isInText = (alternative) => alternative.token_id === token.token_id;
  const listed = token.top_logprobs.some(isInText) ? token.top_logprobs : [...token.top_logprobs, token];
  return listed.map((alternative) => {
    const pick = onPick && (() => onPick(index, alternative));
    const line = bar(spelling(alternative), percent(alternative.logprob), Math.exp(alternative.logprob), pick);
    if (pick) line.tabIndex = -1;
    line.classList.toggle("in-text", isInText(alternative));
    return line;
  });
}

function contents(index) {
  const { logprob, rank, partOf } = tokens[index];
  const caption = (text) => element("p", { className: "hint" }, text);
  if (logprob === null) return [caption("Nothing comes before this token, so it has no score.")];
  const facts = [partOf && `Part of ${partOf}`, rank && `${bitsOf(logprob).toFixed(1)} bits · rank ${rank}`];
  return [...facts.filter(Boolean).map(caption), ...alternativeLines(index)];
}

function place() {
  if (!current) return;
  const [token] = current.getClientRects();
  const { offsetWidth: width, offsetHeight: height } = panel;
  const area = output.getBoundingClientRect();
  if (token.bottom < area.top || token.top > area.bottom) return closeAlternatives(); // it has scrolled out of sight
  // It never covers a button, or a click that was meant for that would branch.
  const floor = Math.min(innerHeight, $("actions").getBoundingClientRect().top) - MARGIN;
  const stop = $("stop").getBoundingClientRect();
  let left = token.left - MARGIN;
  let top = token.bottom;
  if (top + height > floor) top = token.top - height;
  if (top < Math.max(area.top, 0)) {
    top = floor - height;
    left = token.right + width < area.right ? token.right : token.left - width;
  }
  const right = top < stop.bottom ? stop.left : area.right;
  panel.style.left = `${Math.max(MARGIN, Math.min(left, right - width))}px`;
  panel.style.top = `${top}px`;
}

export function closeAlternatives() {
  if (panel.contains(document.activeElement)) output.focus({ preventScroll: true });
  clearTimeout(hoverTimer);
  current?.classList.remove("current");
  current = null;
  panel.hidden = true;
}

/** Says which tokens the output box now shows, and what picking an alternative does. */
export function offerAlternatives(shownTokens, pick) {
  closeAlternatives();
  tokens = shownTokens;
  onPick = pick;
}

function open(span) {
  closeAlternatives();
  if (!span) return;
  panel.replaceChildren(...contents(indexOf(span)));
  panel.hidden = false;
  current = span;
  span.classList.add("current");
  place();
}

/** Brings a token into sight, and opens it. */
export function moveTo(index) {
  const span = index in tokens && spanOf(index);
  if (!span) return;
  span.scrollIntoView({ block: "nearest" });
  open(span);
}

function hover(event) {
  if (event.pointerType === "touch") return;
  clearTimeout(hoverTimer);
  const span = event.type === "pointermove" ? event.target.closest(".token") : null;
  const staying = event.type === "pointermove" && (span === current || event.currentTarget === panel);
  if (!staying) hoverTimer = setTimeout(() => open(span), HOVER_MS);
}

function moveWithinPanel(step) {
  const buttons = [...panel.querySelectorAll("button")];
  const from = buttons.indexOf(document.activeElement);
  if (current) buttons.at(from < 0 ? Math.min(step, 0) : (from + step) % buttons.length).focus();
}

const KEYS = {
  ArrowRight: () => moveTo(current ? indexOf(current) + 1 : 0),
  ArrowLeft: () => moveTo((current ? indexOf(current) : tokens.length) - 1),
  Home: () => moveTo(0),
  End: () => moveTo(tokens.length - 1),
};
const PICKING_KEYS = {
  ArrowDown: () => moveWithinPanel(1),
  ArrowUp: () => moveWithinPanel(-1),
};

function press(event) {
  const action = KEYS[event.key] ?? (onPick && PICKING_KEYS[event.key]);
  if (!action || !tokens.length || event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  action();
}

for (const area of [output, panel]) {
  area.addEventListener("pointermove", hover);
  area.addEventListener("pointerleave", hover);
  area.addEventListener("keydown", press);
}
output.addEventListener("focus", (event) => {
  const isByKeyboard = output.matches(":focus-visible") && !panel.contains(event.relatedTarget);
  if (isByKeyboard) moveTo(isFollowing() ? tokens.length - 1 : 0);
});
output.addEventListener("click", (event) => open(event.target.closest(".token")));
for (const type of ["focusin", "pointerdown"]) {
  addEventListener(type, ({ target }) => output.contains(target) || panel.contains(target) || closeAlternatives());
}
addEventListener("scroll", place, true);
addEventListener("resize", place);
