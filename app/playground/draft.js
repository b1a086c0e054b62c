// A draft is a prompt and the tokens written after it. It is continued from its token ids, because tokenizing its
// text again could give other tokens.

import { call, FieldError, stream } from "./api.js";
import { formatOf } from "./format.js";
import { isSameModel } from "./models.js";
import { startTiming } from "./speed.js";
import { ALTERNATIVES, BROKEN, isPartial } from "./tokens.js";

const MOST_HEALED = 8; // the server's limit
const LONGEST_TAIL = 3; // the bytes of a character, after its first

const withoutBrokenEnd = (text) => (text.endsWith(BROKEN) ? text.slice(0, -1) : text);
const joined = (tokens) => tokens.map((token) => token.text).join("");

function parseIds(text) {
  const words = text.match(/[^\s,[\]]+/g) ?? [];
  if (!words.every((word) => /^\d+$/.test(word))) {
    throw new FieldError("This model has no tokenizer, so the prompt must be token ids, such as 1 2 3.", "prompt");
  }
  return words.map(Number);
}

export class Draft {
  model; // its /info
  prompt; // what the next request sends: the text at first, and ids after that
  lead = ""; // the prompt, as it is shown
  leadIds = [];
  tokens = []; // the server's events; `text` is what each adds to the page. Drafts share them, so they never change
  tail = null; // the prompt's last tokens, until the model has drawn again those that the server heals
  healed = []; // the ones that it has yet to draw
  // Of the latest request:
  request = null;
  speed = null;
  finishReason = null;

  constructor(fields) {
    Object.assign(this, fields);
  }

  /** A space at the end is always healed, since a token has its space in front. A word is only if `finishWord`. */
  static async begin(model, text, finishWord, signal) {
    if (!model.has_tokenizer) {
      const leadIds = parseIds(text);
      return new Draft({ model, prompt: leadIds, lead: leadIds.join(" "), leadIds });
    }
    // The server starts an empty prompt from the end-of-text token.
    const tokenizerInfo = `tokenizer_info?model=${encodeURIComponent(model.model_id)}`;
    const prompt = text || ((await call(tokenizerInfo, undefined, signal)).eos_token ?? "");
    const body = { model: model.model_id, prompt, return_token_strs: true };
    const { tokens: ids, token_strs: texts } = await call("tokenize", body, signal);
    const tail = ids.map((token_id, index) => ({ token_id, token: texts[index] })).slice(-MOST_HEALED);
    const last = tail.at(-1) ?? { token: "" };
    const isUnfinished = last.token.endsWith(" ") || (finishWord && /[\p{L}\p{N}]$/u.test(last.token));
    const wordStart = tail.findLastIndex(({ token }) => /^\s/.test(token)); // the server heals no further back
    const heals = isUnfinished && ids.length > 1 && !tail.slice(Math.max(wordStart, 0)).some(isPartial);
    return new Draft({ model, prompt: text, lead: text, leadIds: ids, tail: heals ? tail : null });
  }

  get route() {
    return "generate";
  }

  get replyKeys() {
    return [this.model.has_tokenizer ? "text" : "token_ids"];
  }

  get text() {
    return this.lead + joined(this.tokens);
  }

  get ids() {
    return [...this.leadIds, ...this.tokens.map((token) => token.token_id)];
  }

  get length() {
    return this.leadIds.length + this.tokens.length;
  }

  /** The text as somebody would type it: with no end-of-text token, and no half of a character. */
  get editableText() {
    const gap = (index) => (index === this.tokens.length - 1 ? "" : "\n\n");
    const pieces = this.tokens.map((token, index) => (this.#isEnd(token) ? gap(index) : token.text));
    return this.lead + pieces.join("").replaceAll(BROKEN, "");
  }

  /** Token ids mean something else to another model, so that one begins again from the text. */
  async forModel(model, signal) {
    if (isSameModel(model, this.model)) return new Draft({ ...this, model });
    return Draft.begin(model, this.editableText, false, signal);
  }

  /** A copy with all of the text as its prompt, and so with no tints or alternatives. */
  flattened() {
    return new Draft({ ...this, lead: this.editableText, leadIds: this.ids, tokens: [] });
  }

  /** A copy to write on, which keeps this many tokens. */
  cut(count = this.tokens.length) {
    const { model, lead, leadIds, tail } = this;
    const draft = new Draft({ model, lead, leadIds, tail, tokens: this.tokens.slice(0, count) });
    const last = draft.tokens.at(-1);
    // The next token may complete a character that the last has begun.
    if (last?.text.endsWith(BROKEN)) draft.tokens[count - 1] = { ...last, text: withoutBrokenEnd(last.text) };
    draft.prompt = this.request || count ? draft.ids : this.prompt;
    return draft;
  }

  /** A copy that ends with `alternative` in place of the token at `index`. */
  branch(index, alternative) {
    const draft = this.cut(index);
    draft.#add({ ...alternative, text: "", top_logprobs: this.tokens[index].top_logprobs }, true);
    return draft.cut();
  }

  /** Asks the server for more, and yields each time that the draft has grown. */
  async *write(options, signal) {
    const hasFormat = Boolean(formatOf(options));
    if (hasFormat) this.tail = null; // the server cannot both heal and keep to a format
    this.request = { model: this.model.model_id, prompt: this.prompt, ...options };
    if (this.tail) this.request.token_healing = true;
    if (this.length + options.max_tokens > this.model.sliding_window_length) this.request.sliding_window = true;

    const timeToken = startTiming();
    let written = 0;
    for await (const event of stream(this.route, { ...this.request, logprobs: ALTERNATIVES }, signal)) {
      const endsFormat = hasFormat && this.#isEnd(event); // the format's end is not the document's
      if (event.token_id !== null && !endsFormat) {
        this.#add(event, written < LONGEST_TAIL);
        this.speed = timeToken();
        written += 1;
      }
      this.finishReason = event.finish_reason;
      yield;
    }
  }

  #isEnd(token) {
    return this.model.has_tokenizer && this.model.end_token_ids.includes(token.token_id);
  }

  #add(event, nearSeam) {
    let text = event.text;
    if (!this.model.has_tokenizer) text = ` ${event.token_id}`;
    else if (isPartial(event) && nearSeam) text = this.#spell(event);
    else if (!isPartial(event) && !text.endsWith(event.token)) text = event.token; // special, healed or picked

    if (event.healed_tokens) this.healed = this.tail.slice(-event.healed_tokens);
    const { healed } = this;
    const staysInPrompt = healed[0]?.token_id === event.token_id; // drawn again as it was
    this.healed = staysInPrompt ? healed.slice(1) : [];
    if (!this.healed.length) this.tail = null;
    if (staysInPrompt) return;
    if (healed.length) {
      this.lead = this.lead.slice(0, -healed.map((token) => token.token).join("").length);
      this.leadIds = this.leadIds.slice(0, -healed.length);
    }
    this.tokens.push({ ...event, text });
  }

  /** A stream knows nothing of the bytes before it, so a character that began there is decoded separately. */
  #spell(event) {
    const run = this.tokens.slice(this.tokens.findLastIndex((token) => !isPartial(token)) + 1);
    const bytes = Uint8Array.from([...run, event].flatMap((token) => token.bytes));
    const text = new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytes);
    return withoutBrokenEnd(text).slice(joined(run).length);
  }
}
