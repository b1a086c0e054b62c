// The panel of a token's alternatives, for a pointer, a finger or the keyboard. The whole text is one tab stop.

import { $, element } from "./dom.js";

const HOVER_MS = 120; // long enough to cross a neighbour on the way to the panel
const MARGIN = 8;
const panel = $("alternatives");
const output = $("output");
let current = null; // the open token's element
let hoverTimer;

const indexOf = (span) => [...$("tokens").children].indexOf(span);

function percent(logprob) {
  const value = 100 * Math.exp(logprob);
  return value < 0.1 ? "<0.1%" : `${value.toFixed(1)}%`;
}

function spelling({ token, token_id }) {
  if (!token || token.includes("\ufffd")) return `${token} #${token_id}`.trim();
  return token.replaceAll(" ", "·").replaceAll("\n", "↵").replaceAll("\t", "→");
}

function choice(alternative, drawn, onclick) {
  const button = element(
    "button",
    { className: drawn ? "drawn" : "", tabIndex: -1, onclick },
    element("span", {}, spelling(alternative)),
    element("small", {}, percent(alternative.logprob)),
  );
  button.style.setProperty("--share", Math.exp(alternative.logprob));
  return button;
}

function place() {
  if (!current) return;
  const [token] = [...current.getClientRects()].sort((a, b) => b.width - a.width); // its space may be on the line above
  const { offsetWidth: width, offsetHeight: height } = panel;
  const area = output.getBoundingClientRect();
  const floor = Math.min(innerHeight, $("results").getBoundingClientRect().top) - MARGIN; // it never covers a button
  let left = token.left - MARGIN;
  let top = token.bottom;
  if (top + height > floor) top = token.top - height;
  if (top < Math.max(area.top, 0)) {
    top = floor - height;
    left = token.right + width < area.right ? token.right : token.left - width;
  }
  panel.style.left = `${Math.max(MARGIN, Math.min(left, area.right - width))}px`;
  panel.style.top = `${top}px`;
}

export function closeAlternatives() {
  if (panel.contains(document.activeElement)) output.focus({ preventScroll: true });
  clearTimeout(hoverTimer);
  current?.classList.remove("current");
  current = null;
  panel.hidden = true;
}

export function offerAlternatives(currentDraft, onPick) {
  function open(span) {
    closeAlternatives();
    if (!span) return;
    const index = indexOf(span);
    const token = currentDraft().tokens[index];
    const isDrawn = (alternative) => alternative.token_id === token.token_id;
    const listed = token.top_logprobs.some(isDrawn) ? token.top_logprobs : [...token.top_logprobs, token];
    panel.replaceChildren(...listed.map((each) => choice(each, isDrawn(each), () => onPick(index, each))));
    panel.hidden = false;
    current = span;
    span.classList.add("current");
    place();
  }

  function hover(event) {
    if (event.pointerType === "touch") return;
    clearTimeout(hoverTimer);
    const span = event.type === "pointermove" ? event.target.closest(".token") : null;
    const staying = event.type === "pointermove" && (span === current || event.currentTarget === panel);
    if (!staying) hoverTimer = setTimeout(() => open(span), HOVER_MS);
  }

  function moveTo(span) {
    span?.scrollIntoView({ block: "nearest" });
    open(span ?? current);
  }

  function moveWithinPanel(step) {
    const buttons = [...panel.children];
    const from = buttons.indexOf(document.activeElement);
    if (current) buttons.at(from < 0 ? Math.min(step, 0) : (from + step) % buttons.length).focus();
  }

  const keys = {
    ArrowRight: () => moveTo(current ? current.nextSibling : $("tokens").firstChild),
    ArrowLeft: () => moveTo(current ? current.previousSibling : $("tokens").lastChild),
    Home: () => moveTo($("tokens").firstChild),
    End: () => moveTo($("tokens").lastChild),
    ArrowDown: () => moveWithinPanel(1),
    ArrowUp: () => moveWithinPanel(-1),
  };

  function press(event) {
    if (!keys[event.key] || event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    keys[event.key]();
  }

  for (const area of [output, panel]) {
    area.addEventListener("pointermove", hover);
    area.addEventListener("pointerleave", hover);
    area.addEventListener("keydown", press);
  }
  output.addEventListener("focus", (event) => {
    if (output.matches(":focus-visible") && !panel.contains(event.relatedTarget)) moveTo($("tokens").lastChild);
  });
  output.addEventListener("click", (event) => open(event.target.closest(".token")));
  for (const type of ["focusin", "pointerdown"]) {
    addEventListener(type, ({ target }) => output.contains(target) || panel.contains(target) || closeAlternatives());
  }
  addEventListener("scroll", place, true);
  addEventListener("resize", place);
}
