// The sampling controls.

import { FieldError } from "./api.js";
import { $ } from "./dom.js";
import { hasCharacterVocabulary } from "./models.js";

// The ranges are the sliders'. A typed number may go beyond them, as far as the server allows.
const SLIDERS = [
  // field, label, default, least, most, step, hint
  ["max_tokens", "Length", 100, 1, 1000, 1, "The most tokens to write at a time."],
  ["temperature", "Temperature", 0.8, 0, 2, 0.05, "Higher is bolder. 0 takes the likeliest."],
  ["top_k", "Top-k", 40, 0, 200, 1, "Only this many likeliest tokens. 0 is off."],
  ["top_p", "Top-p", 0.95, 0, 1, 0.01, "Only this much of the probability. 1 is off."],
  ["min_p", "Min-p", 0, 0, 1, 0.01, "No token below this share of the best."],
  ["repetition_penalty", "Repetition penalty", 1.03, 1, 2, 0.01, "Against tokens already seen. 1 is off."],
  ["no_repeat_ngram_size", "No repeats of", 4, 0, 10, 1, "No run of this many tokens twice. 0 is off."],
];
// One token a character: every token, and every short run, comes twice in ordinary text.
const FOR_CHARACTERS = { max_tokens: 400, repetition_penalty: 1, no_repeat_ngram_size: 0 };

/** What the page calls the API's fields. Each has an input of the same id. */
export const LABELS = new Map([
  ...SLIDERS.map(([field, label]) => [field, label]),
  ["seed", "Seed"],
  ["regex", "The pattern"],
  ["json_schema", "The schema"],
]);
// The inputs that are kept through a reload.
const TYPED = [...LABELS.keys(), "format", "system"];
const CHECKED = ["healing", "tint"];

const withPoint = (text) => text.trim().replace(",", "."); // many countries write 0,7

// Not those that differ from their defaults: a value may be the default of one model or view, and not of another.
const edited = new Set();
$("settings").addEventListener("reset", () => {
  for (const input of $("settings").elements) edited.delete(input.id);
});

const inputs = {};
for (const [field, label, defaultValue, min, max, step, hint] of SLIDERS) {
  const slider = $("slider").content.cloneNode(true);
  const [number, range] = (inputs[field] = slider.querySelectorAll("input"));
  slider.querySelector("span").textContent = label;
  Object.assign(slider.querySelector(".hint"), { textContent: hint, id: `${field}-hint` });
  number.setAttribute("aria-describedby", `${field}-hint`);
  Object.assign(number, { id: field, defaultValue, oninput: () => (range.value = withPoint(number.value)) });
  Object.assign(range, { min, max, step, defaultValue, oninput: () => (number.value = range.value) });
  range.addEventListener("input", () => edited.add(field));
  $("sliders").append(slider);
}
for (const id of TYPED) $(id).addEventListener("input", () => edited.add(id));

/** Changes only the settings that the user has left alone. */
export function suitDefaults(model, viewDefaults) {
  const suited = { ...(model && hasCharacterVocabulary(model) && FOR_CHARACTERS), ...viewDefaults };
  for (const [field, , usual] of SLIDERS) {
    for (const input of inputs[field]) input.defaultValue = suited[field] ?? usual;
  }
}

export function changedSettings() {
  return {
    values: Object.fromEntries([...edited].map((id) => [id, $(id).value])),
    checks: Object.fromEntries(CHECKED.map((id) => [id, $(id).checked])),
  };
}

export function restoreSettings({ values = {}, checks = {} }) {
  for (const [id, value] of Object.entries(values)) $(id).value = value;
  for (const [id, checked] of Object.entries(checks)) $(id).checked = checked;
  for (const id of [...Object.keys(values), ...CHECKED]) $(id).dispatchEvent(new Event("input"));
}

function wholeNumber(field, least) {
  const text = $(field).value.trim();
  if (/^\d{1,15}$/.test(text) && Number(text) >= least) return Number(text);
  throw new FieldError(`${LABELS.get(field)} must be a whole number, ${least} or more, of up to 15 digits.`, field);
}

function decimal(field) {
  const text = withPoint($(field).value);
  if (/^(\d{1,15}(\.\d*)?|\.\d+)$/.test(text)) return Number(text);
  throw new FieldError(`${LABELS.get(field)} must be a number, such as ${$(field).defaultValue}.`, field);
}

/** The options of a request. The seed is drawn here, since a stream that is stopped never reports the server's. */
export function samplingOptions() {
  const options = {};
  for (const [field, , , least, , step] of SLIDERS) {
    options[field] = step === 1 ? wholeNumber(field, least) : decimal(field);
  }
  options.seed = $("seed").value.trim() ? wholeNumber("seed", 0) : Math.floor(Math.random() * 1e6);
  return options;
}
