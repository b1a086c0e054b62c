// A draft is a prompt and the tokens written after it. It is continued from its token ids, because tokenizing its
// text again could give other tokens.

import { call, stream } from "./api.js";

const ALTERNATIVES = 5;
const MOST_HEALED = 8; // the server's limit
const BROKEN = "\ufffd"; // the server's spelling of bytes that are not a whole character
const LONGEST_TAIL = 3; // the bytes of a character, after its first

const isPartial = (token) => token.token.includes(BROKEN);
const withoutBrokenEnd = (text) => (text.endsWith(BROKEN) ? text.slice(0, -1) : text);
const joined = (tokens) => tokens.map((token) => token.text).join("");

function parseIds(text) {
  const words = text.match(/[^\s,[\]]+/g) ?? [];
  if (!words.every((word) => /^\d+$/.test(word))) {
    throw new Error("This model has no tokenizer, so the prompt must be token ids, such as 1 2 3.");
  }
  return words.map(Number);
}

export class Draft {
  lead = ""; // the prompt, as it is shown
  leadIds = [];
  tokens = []; // the server's events; `text` is what each adds to the page
  tail = null; // the prompt's last tokens, until the model has drawn again those that the server heals
  healed = []; // the ones that it has yet to draw
  // Of the latest request:
  request = null;
  written = 0;
  firstTokenMs = null;
  tokensPerSecond = null;
  finishReason = null;

  /** `prompt` is what the first request sends; later ones send ids. */
  constructor(model, prompt, fields) {
    Object.assign(this, fields, { model, prompt });
  }

  /** A space at the end is always healed, since a token has its space in front. A word is only if `finishWord`. */
  static async begin(model, text, finishWord, signal) {
    if (!model.has_tokenizer) {
      const leadIds = parseIds(text);
      return new Draft(model, leadIds, { lead: leadIds.join(" "), leadIds });
    }
    // The server starts an empty prompt from the end-of-text token.
    const prompt = text || ((await call("tokenizer_info", undefined, signal)).eos_token ?? "");
    const { tokens: ids, token_strs: texts } = await call("tokenize", { prompt, return_token_strs: true }, signal);
    const tail = ids.map((token_id, index) => ({ token_id, token: texts[index] })).slice(-MOST_HEALED);
    const last = tail.at(-1) ?? { token: "" };
    const isUnfinished = last.token.endsWith(" ") || (finishWord && /[\p{L}\p{N}]$/u.test(last.token));
    const heals = isUnfinished && ids.length > 1 && !tail.some(isPartial);
    return new Draft(model, text, { lead: text, leadIds: ids, tail: heals ? tail : null });
  }

  get text() {
    return this.lead + joined(this.tokens);
  }

  /** The text as somebody would type it: with no end-of-text token, and no half of a character. */
  get editableText() {
    const last = this.tokens.length - 1;
    const gap = (index) => (index === last ? "" : "\n\n");
    const pieces = this.tokens.map((token, index) => (token.finish_reason === "stop" ? gap(index) : token.text));
    return this.lead + pieces.join("").replaceAll(BROKEN, "");
  }

  /** Token ids mean something else to another model, so that one begins again from the text. */
  async forModel(model, signal) {
    const isSame = JSON.stringify(model) === JSON.stringify(this.model);
    return isSame ? this : Draft.begin(model, this.editableText, false, signal);
  }

  /** A copy with all of the text as its prompt, and so with no tints or alternatives. */
  flattened() {
    const leadIds = [...this.leadIds, ...this.tokens.map((token) => token.token_id)];
    return new Draft(this.model, this.prompt, { ...this, lead: this.text, leadIds, tokens: [] });
  }

  /** A copy that keeps this many tokens. */
  cut(count = this.tokens.length) {
    const { lead, leadIds, tail } = this;
    const tokens = this.tokens.slice(0, count).map((token) => ({ ...token }));
    if (count) tokens.at(-1).text = withoutBrokenEnd(tokens.at(-1).text); // the next token may complete it
    const ids = [...leadIds, ...tokens.map((token) => token.token_id)];
    const untouched = !this.written && !count;
    return new Draft(this.model, untouched ? this.prompt : ids, { lead, leadIds, tail, tokens });
  }

  /** A copy that ends with `alternative` in place of the token at `index`. */
  async branch(index, alternative, signal) {
    const draft = this.cut(index);
    await draft.#add({ ...alternative, text: "", top_logprobs: this.tokens[index].top_logprobs }, true, signal);
    return draft.cut();
  }

  /** Asks the server for more, and calls `onChange` as the draft grows. */
  async write(options, signal, onChange) {
    const length = this.leadIds.length + this.tokens.length;
    this.request = { prompt: this.prompt, ...options };
    if (this.tail) this.request.token_healing = true;
    if (length + options.max_tokens > this.model.max_total_tokens) this.request.sliding_window = true;

    const started = performance.now();
    for await (const event of stream({ ...this.request, logprobs: ALTERNATIVES }, signal)) {
      const elapsed = performance.now() - started;
      if (event.token_id !== null) {
        await this.#add(event, this.written < LONGEST_TAIL, signal);
        this.firstTokenMs ??= elapsed;
        if (elapsed > this.firstTokenMs) this.tokensPerSecond = (1000 * this.written) / (elapsed - this.firstTokenMs);
        this.written += 1;
      }
      this.finishReason = event.finish_reason;
      onChange();
    }
  }

  async #add(event, nearSeam, signal) {
    let text = event.text;
    if (!this.model.has_tokenizer) text = ` ${event.token_id}`;
    else if (isPartial(event) && nearSeam) text = await this.#spell(event, signal);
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
  async #spell(event, signal) {
    const run = this.tokens.slice(this.tokens.findLastIndex((token) => !isPartial(token)) + 1);
    const tokens = [...run, event].map((token) => token.token_id);
    const { prompt: text } = await call("detokenize", { tokens }, signal);
    return withoutBrokenEnd(text).slice(joined(run).length);
  }
}
