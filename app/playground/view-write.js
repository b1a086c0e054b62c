// The Write view: continues a prompt, and branches from any token.

import { $, setText } from "./dom.js";
import { Draft } from "./draft.js";
import { formatNote, formatOf, formatOption } from "./format.js";
import { samplingOptions } from "./settings.js";
import { showSeedAndSpeed } from "./speed.js";
import { drawTokens } from "./token-text.js";
import { View } from "./view.js";
import { change, run } from "./workspace.js";

// GPT-2 continues documents and follows no instructions, so each example is the start of a document.
// They have no digits and only common punctuation, so that most character models can read them.
const EXAMPLES = {
  Story: "The lighthouse keeper had not seen a ship in eleven years. Then, one night in November,",
  News: "GENEVA - Scientists announced on Tuesday that they had discovered a new kind of",
  Recipe: "Grandma's Apple Pie\n\nIngredients:\n\nSix large apples, peeled and sliced\n\nOne cup of",
  Interview: "An interview with the first gardener on Mars.\n\nQ: What do you miss most about Earth?\n\nA:",
};

function contextNote({ length, model }) {
  const { max_total_tokens: context, sliding_window_length: most } = model;
  if (length <= most) return "";
  const least = Math.max(Math.floor(context / 2), 1);
  return `The text outgrows the context of ${context} tokens, so the model reads only its last ${least} to ${most}.`;
}

function endingNote(draft) {
  if (formatOf(draft.request)) return formatNote(draft);
  return draft.finishReason === "stop" ? "The model ended the text. Continue starts a new document." : "";
}

export class WriteView extends View {
  name = "write";
  Result = Draft;
  submitLabel = "Generate";
  outputLabel = "Text";
  outputPlaceholder = "The text will appear here.";
  draw = drawTokens;

  promptWords(model) {
    if (model?.has_tokenizer === false) {
      const placeholder = `This model has no tokenizer. Give it ids, 0 to ${model.vocab_size - 1}, such as 1 2 3.`;
      return { label: "Prompt, as token ids", placeholder };
    }
    return { label: "Prompt", placeholder: "Begin a text, and the model will carry on." };
  }

  examples() {
    return EXAMPLES;
  }

  notes(draft) {
    const leftFormat = this.history.current.extendsText && $("format").value;
    return [endingNote(draft), leftFormat && "Continue and branches do not keep to the format.", contextNote(draft)];
  }

  otherModelNote(theirs, chosen) {
    return `This was written by ${theirs}, and ${chosen} will go on from its text.`;
  }

  showFigures(draft) {
    if (!draft) return;
    showSeedAndSpeed(draft);
    setText($("count"), `${draft.leadIds.length} + ${draft.tokens.length}`);
  }

  submit(text, changes) {
    const findStart = (model, signal) => Draft.begin(model, text, $("healing").checked, signal);
    this.#write(findStart, { ...changes, extendsText: false });
  }

  carryOn() {
    if (this.result) this.#write(() => this.result.cut(), { extendsText: true });
  }

  pickAlternative = (index, alternative) => {
    this.#write(() => this.result.branch(index, alternative), { extendsText: true });
  };

  retry() {
    const { start, extendsText } = this.history.current;
    this.#write(() => start, { extendsText });
  }

  edit() {
    change(() => this.history.push({ prompt: this.result.editableText }));
    $("prompt").focus();
  }

  /** A format describes all that follows the prompt, so it cannot apply to a part that `extendsText`. */
  #write(findStart, changes) {
    run(async function* (model, signal) {
      const options = { ...samplingOptions(), ...(changes.extendsText ? {} : formatOption()) };
      const start = await (await findStart(model, signal)).forModel(model, signal);
      const result = start.cut();
      for await (const _ of result.write(options, signal)) yield { ...changes, start, result };
    });
  }
}
