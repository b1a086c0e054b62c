// Shows what went wrong, in the page's own words, and marks the field that caused it.

import { apiKey, Refusal } from "./api.js";
import { $ } from "./dom.js";
import { LABELS } from "./settings.js";

function messageOf(error) {
  if (error.field !== "key" || !(error instanceof Refusal)) {
    return error.message.replace(/`(\w+)`/g, (quoted, name) => LABELS.get(name) ?? quoted);
  }
  if (apiKey.get()) return "The server did not accept this API key. Check it, and enter it again.";
  return "This server needs an API key: the one given to it as --api-key or GPT2_API_KEY. Enter it under “API key”.";
}

export function clearProblem() {
  $("problem").hidden = true;
  for (const input of document.querySelectorAll("[aria-invalid]")) input.removeAttribute("aria-invalid");
}

export function showProblem(error) {
  clearProblem();
  Object.assign($("problem"), { textContent: messageOf(error), hidden: false });
  if (error.field !== "key" && !LABELS.has(error.field)) return;
  $(error.field).setAttribute("aria-invalid", true);
  $(error.field).focus();
}
