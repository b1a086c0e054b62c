// The box that shows a result, and keeps the end of a growing text in sight unless the reader has scrolled away.

import { $ } from "./dom.js";

const NEAR_END = 40; // pixels
const output = $("output");
let shown = null;
let following = false;

function follow() {
  if (following) output.scrollTop = output.scrollHeight;
}

output.addEventListener("scroll", () => {
  following = output.scrollHeight - output.scrollTop - output.clientHeight < NEAR_END;
});
new ResizeObserver(follow).observe(output);

export const isFollowing = () => following;

/** `draw` is told whether the box was emptied for this result, and otherwise has only to add what is new. */
export function showOutput(result, draw, fromEnd) {
  const isNew = result !== shown;
  shown = result;
  if (isNew) {
    output.replaceChildren();
    output.scrollTop = 0;
    following = fromEnd;
  }
  if (result) draw(output, result, isNew);
  follow();
}
