// A text with the model's score for each of its tokens.

import { call, FieldError } from "./api.js";
import { ALTERNATIVES, isPartial } from "./tokens.js";

const MOST_TOKENS = 20_000; // each comes with its alternatives, and is an element of the page

/**
 * Shares out the text as it was typed, which a tokenizer may not spell the same. Of the tokens that spell one
 * character, the first shows it.
 */
function piecesOf(text, tokens) {
  const characters = [...text]; // offsets count code points
  let shown = 0;
  return tokens.map((token, index) => {
    const start = shown;
    shown = index === tokens.length - 1 ? characters.length : Math.max(shown, token.end);
    return characters.slice(start, shown).join("");
  });
}

export class Scores {
  model; // its /info
  request;
  lead = ""; // text that is shown without tints
  // As in a draft, with a `rank`, and for some bytes of a character, what they are `partOf`.
  // The first has no `logprob` if the model has no start token.
  tokens = [];
  perplexity; // null if no token could be scored
  tokenCount; // of those that were scored

  constructor(fields) {
    Object.assign(this, fields);
  }

  /** /score has the figures and the offsets, and an echo of the same ids has the alternatives. */
  static async of(model, text, signal) {
    const name = model.model_id;
    const tokenizing = { model: name, prompt: text, add_special_tokens: false };
    const { tokens: ids } = await call("tokenize", tokenizing, signal);
    if (!ids.length) throw new FieldError("There is nothing to score. Type or paste a text.", "prompt");
    if (ids.length > MOST_TOKENS) {
      const cause = `This text has ${ids.length} tokens, and the page scores up to ${MOST_TOKENS}.`;
      throw new FieldError(`${cause} Shorten it, or use the command gpt2-server score.`, "prompt");
    }

    const request = { model: name, text, detail: "tokens" };
    const [score] = (await call("score", request, signal)).scores;
    const prompt = [...model.score_start_ids, ...ids];
    const echo = { model: name, prompt, max_tokens: 0, echo: true, logprobs: ALTERNATIVES, sliding_window: true };
    const echoed = (await call("generate", echo, signal)).prompt_logprobs.slice(-ids.length);

    const pieces = piecesOf(text, score.tokens);
    const tokens = score.tokens.map(({ rank, text: whole }, index) => {
      const token = { ...echoed[index], rank, text: pieces[index] };
      return isPartial(token) ? { ...token, partOf: whole.trim() } : token;
    });
    return new Scores({ model, request, tokens, perplexity: score.perplexity, tokenCount: score.token_count });
  }

  get route() {
    return "score";
  }

  get replyKeys() {
    return ["scores", 0, "perplexity"];
  }

  get text() {
    return this.request.text;
  }

  /** A copy with no tints or alternatives. */
  flattened() {
    return new Scores({ ...this, lead: this.text, tokens: [] });
  }
}
