// The pattern or JSON schema that new text has to fit.

import { FieldError } from "./api.js";
import { $ } from "./dom.js";
import { LABELS } from "./settings.js";

$("format").oninput = () => {
  const chosen = $("format").value;
  for (const part of document.querySelectorAll("[data-format]")) part.hidden = part.dataset.format !== chosen;
};

/** The text is not trimmed, since a pattern's spaces count. */
function typed(field) {
  if ($(field).value) return $(field).value;
  throw new FieldError(`${LABELS.get(field)} is empty. Type one, or set Format to “Any text”.`, field);
}

/** It is sent as it was typed: JavaScript would round large integers, and put keys that are numbers first. */
function schema() {
  const text = typed("json_schema");
  let parsed;
  try {
    parsed = JSON.parse(text);
  } catch (error) {
    throw new FieldError(`The schema is not JSON: ${error.message}.`, "json_schema");
  }
  if (parsed && typeof parsed === "object" && !Array.isArray(parsed)) return text;
  throw new FieldError('The schema must be a JSON object, such as {"type": "integer"}.', "json_schema");
}

/** The option of a request, if the user has chosen a format. */
export function formatOption() {
  if ($("format").value === "regex") return { regex: typed("regex") };
  if ($("format").value === "json_schema") return { json_schema: schema() };
  return {};
}

/** What the page calls the format of a request, or "" if it has none. */
export function formatOf(request) {
  if (request.regex) return "pattern";
  return request.json_schema ? "schema" : "";
}

/** Says whether a text that has ended fits its format. */
export function formatNote({ request, finishReason }) {
  const format = formatOf(request);
  if (!format || !finishReason) return "";
  if (finishReason === "stop") return `The text fits the ${format}.`;
  return `The text ran out of tokens, so it may not fit the ${format}: raise Length, and Retry.`;
}
