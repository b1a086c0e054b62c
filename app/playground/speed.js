// How fast a stream arrives, as the browser sees it.

import { $, setText } from "./dom.js";

/** Returns a function to call for each token, which gives the speed so far. */
export function startTiming() {
  const started = performance.now();
  let firstTokenMs = null;
  let count = 0;
  return () => {
    const elapsed = performance.now() - started;
    firstTokenMs ??= elapsed;
    count += 1;
    const seconds = (elapsed - firstTokenMs) / 1000;
    return { firstTokenMs, tokensPerSecond: seconds ? (count - 1) / seconds : null };
  };
}

export function showSeedAndSpeed({ request, speed }) {
  setText($("last-seed"), String(request.seed));
  setText($("first-token"), speed ? `${Math.round(speed.firstTokenMs)} ms` : "–");
  setText($("rate"), speed?.tokensPerSecond?.toFixed(0) ?? "–");
}
