// The Score view: tints the user's own text by how much each token surprises the model.

import { bar, moveTo } from "./alternatives.js";
import { $, setText } from "./dom.js";
import { Scores } from "./scores.js";
import { drawTokens } from "./token-text.js";
import { bitsOf, spelling } from "./tokens.js";
import { View } from "./view.js";
import { run } from "./workspace.js";

const LISTED = 8; // of the most surprising tokens
const EXAMPLES = {
  Plain: "She poured herself a cup of coffee, sat down at the kitchen table, and opened the morning paper.",
  Odd: "She poured herself a cup of gravel, sat down at the kitchen ceiling, and opened the morning walrus.",
  Repeated: "Blue owls seldom juggle in Peru. Blue owls seldom juggle in Peru. Blue owls seldom juggle in Peru.",
};

function showSurprises(tokens) {
  const scored = [...tokens.entries()].filter(([, token]) => token.logprob !== null);
  const listed = scored.sort(([, one], [, other]) => one.logprob - other.logprob).slice(0, LISTED);
  const lines = listed.map(([index, token]) => {
    const share = token.logprob / listed[0][1].logprob;
    const name = token.partOf ? `part of ${token.partOf}` : spelling(token);
    return bar(name, `${bitsOf(token.logprob).toFixed(1)} bits`, share, () => {
      $("output").focus({ preventScroll: true });
      moveTo(index);
    });
  });
  $("surprises").replaceChildren(...lines);
  $("surprises-group").hidden = !lines.length;
}

export class ScoreView extends View {
  name = "score";
  Result = Scores;
  submitLabel = "Score";
  outputLabel = "Surprisal";
  outputPlaceholder = "Your text will appear here, tinted where it surprises the model.";
  draw = drawTokens;
  followsEnd = false;
  waitingNote = "Waiting for the server. A long text takes a while to score.";
  #writeView;

  constructor(writeView) {
    super();
    this.#writeView = writeView;
  }

  obstacle(model) {
    if (model.has_tokenizer) return super.obstacle(model);
    return `${model.model_id} has no tokenizer, so it cannot score a text.`;
  }

  promptWords() {
    return { label: "Your text", placeholder: "Type or paste a text, and see where it surprises the model." };
  }

  repeatNote() {
    return "";
  }

  examples() {
    const written = this.#writeView.result?.editableText;
    return written ? { ...EXAMPLES, "From Write": written } : EXAMPLES;
  }

  notes({ text, tokens, tokenCount, model }) {
    const context = model.max_total_tokens;
    const isLong = tokenCount >= context; // the token before them has no score
    return [
      text !== this.history.current.prompt && "These scores are for the text before you changed it.",
      !tokens.length && "The tints were too large to keep through the reload.",
      isLong && `The text outgrows the context of ${context} tokens, so it was read in overlapping parts.`,
    ];
  }

  otherModelNote(theirs, chosen) {
    return `These scores are by ${theirs}, not by ${chosen}.`;
  }

  showFigures(scores) {
    showSurprises(scores?.tokens ?? []);
    if (!scores) return;
    const { perplexity, tokenCount } = scores;
    setText($("perplexity"), perplexity?.toFixed(1) ?? "–");
    setText($("bits"), perplexity ? Math.log2(perplexity).toFixed(2) : "–");
    setText($("scored"), String(tokenCount));
  }

  submit(text, changes) {
    run(async function* (model, signal) {
      yield { ...changes, result: await Scores.of(model, text, signal) };
    });
  }

  /** Models are picked here to compare them. */
  modelPicked() {
    if (this.result) this.submit(this.result.text);
    else super.modelPicked();
  }
}
