// Shows what went wrong, in the page's own words, and marks the field that caused it.

import { apiKey, Refusal } from "./api.js";
import { $ } from "./dom.js";
import { LABELS } from "./settings.js";

const PROMPT_FIELDS = ["prompt", "text", "messages"]; // the API's names for what is typed into the main box

function inputOf({ field }) {
  if (PROMPT_FIELDS.includes(field)) return $("prompt");
  return field === "key" || LABELS.has(field) ? $(field) : null;
}

function messageOf(error) {
  if (!(error instanceof Refusal)) return error.message;
  if (error.field === "key") {
    if (apiKey.value) return "The server did not accept this API key. Check it, and enter it again.";
    return "This server needs an API key: the one given to it as --api-key or GPT2_API_KEY.";
  }
  if (error.code === "context_length_exceeded" && error.field === "messages") {
    return "This message and the system message leave no room for a reply in the model's context. Shorten them.";
  }
  return error.message
    .replace(/^`(prompt|text|messages)` cannot be tokenized\. /, "")
    .replace(/^`prompt`/, "The prompt")
    .replace(/`(\w+)`/g, (quoted, name) => LABELS.get(name) ?? quoted);
}

export function clearProblem() {
  $("problem").hidden = true;
  for (const input of document.querySelectorAll("[aria-invalid]")) {
    input.removeAttribute("aria-invalid");
    input.removeAttribute("aria-errormessage");
  }
}

export function showProblem(error) {
  clearProblem();
  Object.assign($("problem"), { textContent: messageOf(error), hidden: false });
  if (error.field === "key") $("key-form").hidden = false;
  const input = inputOf(error);
  input?.setAttribute("aria-invalid", true);
  input?.setAttribute("aria-errormessage", "problem");
  input?.focus({ preventScroll: true });
  input?.scrollIntoView({ block: "nearest" });
}

/** The key is asked for only while the server refuses requests. */
export function hideKeyForm() {
  if ($("key-form").contains(document.activeElement)) $("prompt").focus();
  $("key-form").hidden = true;
}
