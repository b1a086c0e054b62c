// What the user and the model have said. The last message is the reply to the latest request.

import { stream } from "./api.js";
import { startTiming } from "./speed.js";

export class Conversation {
  model; // the /info of the one that wrote the last reply
  messages = [];
  // Of the latest request:
  request = null;
  speed = null;
  finishReason = null;
  dropped = 0; // the oldest messages, for which the context had no room

  constructor(fields) {
    Object.assign(this, fields);
  }

  get route() {
    return "v1/chat/completions";
  }

  get replyKeys() {
    return ["choices", 0, "message", "content"];
  }

  get text() {
    return this.messages.map((message) => message.content).join("\n");
  }

  /** It has no tokens to leave out. */
  flattened() {
    return this;
  }

  /** Asks the server for a reply, and yields each time that it has grown. */
  async *answer(system, options, signal) {
    const opening = system.trim() ? [{ role: "system", content: system }] : [];
    const messages = [...opening, ...this.messages];
    this.request = { model: this.model.model_id, messages, ...options, truncation: "auto" };
    const reply = { role: "assistant", content: "" };
    this.messages = [...this.messages, reply];

    const timeToken = startTiming();
    for await (const chunk of stream(this.route, this.request, signal)) {
      const [choice] = chunk.choices;
      reply.content += choice.delta.content;
      this.dropped = chunk.dropped_messages ?? 0;
      this.finishReason = choice.finish_reason;
      this.speed = timeToken();
      yield;
    }
  }
}
