// The Chat view, for a model that has a chat template.

import { Conversation } from "./conversation.js";
import { $, element, setText } from "./dom.js";
import { formatNote, formatOf, formatOption } from "./format.js";
import { samplingOptions } from "./settings.js";
import { showSeedAndSpeed } from "./speed.js";
import { View } from "./view.js";
import { change, run, showStatus } from "./workspace.js";

const SPEAKERS = { user: "You", assistant: "Model" };

function messageElement({ role, content }, isDropped) {
  const speaker = SPEAKERS[role] + (isDropped ? " · no longer read" : "");
  const parts = [element("h3", { className: "hint" }, speaker), element("p", { dir: "auto" }, content.trim())];
  const message = element("div", { className: `message ${role}` }, ...parts);
  message.classList.toggle("dropped", isDropped);
  return message;
}

function drawMessages(output, { messages, dropped }, isNew) {
  if (isNew) output.append(...messages.map((message, index) => messageElement(message, index < dropped)));
  setText(output.lastChild.lastChild, messages.at(-1).content.trim());
}

function contextNote({ dropped, model }) {
  if (!dropped) return "";
  const cause = `The conversation and Length outgrow the context of ${model.max_total_tokens} tokens`;
  return `${cause}, so the model no longer reads the first ${dropped} messages.`;
}

function endingNote(conversation) {
  if (formatOf(conversation.request)) return formatNote(conversation);
  return conversation.finishReason === "length" ? "The reply was cut short, by Length or by the context's end." : "";
}

export class ChatView extends View {
  name = "chat";
  Result = Conversation;
  cards = ["result", "compose"];
  defaults = { no_repeat_ngram_size: 0 }; // a reply has to be able to quote the question
  submitLabel = "Send";
  submitKeys = "Enter";
  outputLabel = "Conversation";
  outputPlaceholder = "The conversation will appear here.";
  draw = drawMessages;
  #replySignal = AbortSignal.abort(); // of the latest reply that began; it is aborted once that has ended

  obstacle(model) {
    if (model.has_chat_template) return super.obstacle(model);
    return `${model.model_id} has no chat template, so it cannot chat. Serve it with --chat-template to give it one.`;
  }

  promptWords() {
    return { label: "Message", placeholder: "Say something." };
  }

  notes(conversation) {
    return [endingNote(conversation), contextNote(conversation)];
  }

  otherModelNote(theirs, chosen) {
    return `The last reply is by ${theirs}, and the next will be by ${chosen}.`;
  }

  showFigures(conversation) {
    if (conversation) showSeedAndSpeed(conversation);
  }

  bringIntoSight() {
    $("main").scrollIntoView({ block: "nearest" });
  }

  /** The message stays in its box until the reply begins, and what is typed after it meanwhile stays for good. */
  submit(text) {
    if (!text.trim()) return;
    if (!this.#replySignal.aborted) return showStatus("The model is still writing: wait for it, or press Stop.");
    const messages = [...(this.result?.messages ?? []), { role: "user", content: text }];
    this.#answer(messages, (typed) => (typed.startsWith(text) ? typed.slice(text.length) : typed));
  }

  retry() {
    this.#answer(this.result.messages.slice(0, -1), (typed) => typed);
  }

  clear() {
    change(() => this.history.push({ result: null }));
    $("prompt").focus();
  }

  #answer(messages, leftInBox) {
    const { history } = this;
    const noteBeginning = (signal) => (this.#replySignal = signal);
    run(async function* (model, signal) {
      const options = { ...samplingOptions(), ...formatOption() };
      const result = new Conversation({ model, messages });
      for await (const _ of result.answer($("system").value, options, signal)) {
        noteBeginning(signal);
        yield { result, prompt: leftInBox(history.current.prompt) };
      }
    });
  }
}
