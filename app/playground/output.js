// Shows a draft: its tinted tokens, and the figures of its latest request.

import { $, element } from "./dom.js";

const MOST_SURPRISE = Math.log(1000); // the tint is full at one chance in a thousand
let shown = null;
let frame = null; // the animation frame that will show new tokens

function tokenElement(token) {
  const span = element("span", { className: "token" }, token.text);
  span.classList.toggle("breaks", token.text.startsWith("\n"));
  span.style.setProperty("--surprise", Math.min(-token.logprob / MOST_SURPRISE, 1).toFixed(2));
  return span;
}

/** Adds only what is new, and follows the end of the text unless the reader has scrolled away from it. */
export function showDraft(draft) {
  cancelAnimationFrame(frame);
  frame = null;
  const output = $("output");
  const following = draft !== shown || output.scrollHeight - output.scrollTop - output.clientHeight < 40;
  if (draft !== shown) $("tokens").replaceChildren();
  shown = draft;
  const { lead = "", tokens = [] } = draft ?? {};
  if ($("lead").textContent !== lead) $("lead").textContent = lead;
  for (const token of tokens.slice($("tokens").childElementCount)) $("tokens").append(tokenElement(token));
  if (following) output.scrollTop = output.scrollHeight;
  $("figures").hidden = !draft;
  if (draft) showFigures(draft);
}

/** A small model writes thousands of tokens a second, and the page cannot be laid out for each. */
export function showDraftSoon(draft) {
  frame ??= requestAnimationFrame(() => showDraft(draft));
}

function showFigures(draft) {
  $("last-seed").textContent = draft.request.seed;
  $("first-token").textContent = draft.firstTokenMs === null ? "–" : `${Math.round(draft.firstTokenMs)} ms`;
  $("rate").textContent = draft.tokensPerSecond?.toFixed(0) ?? "–";
  $("count").textContent = `${draft.leadIds.length} + ${draft.tokens.length}`;
}
