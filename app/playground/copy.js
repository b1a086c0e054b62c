// The "Copy as" buttons.

import { apiKey } from "./api.js";
import { $, chip } from "./dom.js";
import { SNIPPETS } from "./snippets.js";

async function copy(language, result) {
  const code = SNIPPETS[language]({
    url: new URL(result.route, document.baseURI).href,
    body: result.request,
    keyed: Boolean(apiKey.value),
    printed: result.replyKeys,
  });
  Object.assign($("snippet"), { textContent: code, hidden: false });
  try {
    await navigator.clipboard.writeText(code);
  } catch {
    // Plain HTTP has no navigator.clipboard, except on localhost.
    getSelection().selectAllChildren($("snippet"));
    if (!document.execCommand("copy")) return "The browser would not copy the code, so it is selected below.";
  }
  return `Copied as ${language}.`;
}

export function offerCopying(currentResult, showStatus) {
  for (const language of Object.keys(SNIPPETS)) {
    $("languages").append(chip(language, async () => showStatus(await copy(language, currentResult()))));
  }
}
