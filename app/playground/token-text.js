// Draws a result's `lead` and its `tokens`, each tinted by how much it surprised the model.

import { element, setText } from "./dom.js";

const UNLIKELY = Math.log(1 / 100);
const RARE = Math.log(1 / 1000); // the tint is full from here on
// A browser lays out a whole block again when a token is added to it, so a long text is split into many.
const BLOCK_TOKENS = 200; // after these, a block ends at the next line break
const LONG_BLOCK_TOKENS = 1000; // after these, at the next space, even if that leaves a line short
const MOST_BLOCK_TOKENS = 2000;
let lead = null;
let spans = [];
let blockStart = 0; // the index of the last block's first token

export const spanOf = (index) => spans[index];
export const indexOf = (span) => spans.indexOf(span);

function tokenElement({ logprob }, text) {
  const span = element("span", { className: "token" }, text);
  span.classList.toggle("breaks", text.startsWith("\n"));
  span.classList.toggle("unlikely", logprob < UNLIKELY && logprob >= RARE);
  span.classList.toggle("rare", logprob < RARE);
  span.style.setProperty("--surprise", Math.min((logprob ?? 0) / RARE, 1).toFixed(2));
  return span;
}

function startsBlock(token) {
  const count = spans.length - blockStart;
  if (count < BLOCK_TOKENS) return false;
  if (spans.at(-1).textContent.endsWith("\n")) return true;
  const isBetweenWords = token.text.startsWith(" ");
  return count >= (isBetweenWords ? LONG_BLOCK_TOKENS : MOST_BLOCK_TOKENS);
}

function addBlock(output, ...children) {
  output.append(element("div", { className: "block" }, ...children));
  blockStart = spans.length;
}

export function drawTokens(output, result, isNew) {
  if (isNew) {
    lead = element("span", { id: "lead" });
    spans = [];
    addBlock(output, lead);
  }
  setText(lead, result.lead);
  for (const token of result.tokens.slice(spans.length)) {
    const space = /^ \S/.test(token.text) ? " " : ""; // left untinted, so that words stand apart
    const span = tokenElement(token, token.text.slice(space.length));
    if (space) output.lastChild.append(space);
    if (startsBlock(token)) addBlock(output);
    output.lastChild.append(span);
    spans.push(span);
  }
}
