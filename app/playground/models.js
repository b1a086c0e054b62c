// The model picker, and what the server says about the chosen model.

import { call } from "./api.js";
import { $, element, setText } from "./dom.js";

const MOST_CHARACTERS = 512; // a vocabulary up to this size is taken to be of characters or bytes

export const hasCharacterVocabulary = (model) => model.vocab_size <= MOST_CHARACTERS;

/** A model that was trained again keeps its name, but its token ids may stand for other text. */
export const isSameModel = (one, other) =>
  ["model_id", "vocab_size", "vocabulary_digest"].every((field) => one[field] === other[field]);

function showModels(names, model) {
  const picker = $("picker");
  const listed = [...picker.options].map((option) => option.value);
  if (JSON.stringify(listed) !== JSON.stringify(names)) {
    picker.replaceChildren(...names.map((name) => element("option", { value: name }, name)));
  }
  picker.value = model.model_id;
  picker.hidden = names.length === 1;
  const facts = [model.device, `${model.max_total_tokens} tokens of context`];
  setText($("model"), (picker.hidden ? [model.model_id, ...facts] : facts).join(" · "));
}

/** The /info of the model of this name, or of the first if the server has been restarted without it. */
export async function loadModel(wanted, signal) {
  const names = (await call("v1/models", undefined, signal)).data.map((card) => card.id);
  const name = names.includes(wanted) ? wanted : names[0];
  const model = await call(`info?model=${encodeURIComponent(name)}`, undefined, signal);
  showModels(names, model);
  return model;
}

/** Tells whether a text has only characters that the model knows. */
export async function loadReadabilityTest(model, signal) {
  if (!model.has_tokenizer) return () => false;
  if (!hasCharacterVocabulary(model)) return () => true;
  const everyToken = [...Array(model.vocab_size).keys()];
  const { prompt: known } = await call("detokenize", { model: model.model_id, tokens: everyToken }, signal);
  return (text) => [...text].every((character) => known.includes(character));
}
