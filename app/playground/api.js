// Calls to the server. Paths are relative, so the page works under any prefix of a proxy.

import { readStored, store } from "./storage.js";

const KEY = "gpt2-server.key";

export const apiKey = {
  value: readStored(KEY) ?? "",
  set(key) {
    this.value = key.trim();
    store(KEY, this.value);
  },
};

/** `field` is the id of the input that caused it, if one did. */
export class FieldError extends Error {
  constructor(message, field) {
    super(message);
    this.field = field;
  }
}

/** An error of the server's. */
export class Refusal extends FieldError {
  constructor({ message, param, code }) {
    super(message, code === "invalid_api_key" ? "key" : param);
    this.code = code;
  }
}

async function send(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  if (/[^ -~]/.test(apiKey.value)) throw new FieldError("An API key has ASCII characters only.", "key");
  if (apiKey.value) headers.Authorization = `Bearer ${apiKey.value}`;
  const request = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await fetch(path, request).catch(() => {
    throw new Error("The server cannot be reached. Is it still running?");
  });
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({})); // a proxy's error page is not JSON
  throw error?.message ? new Refusal(error) : new Error(`The server answered with status ${response.status}.`);
}

export const call = async (path, body, signal) => (await send(path, body, signal)).json();

/** Yields each event of a streamed reply. */
export async function* stream(path, body, signal) {
  const response = await send(path, { ...body, stream: true }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  let complete = false;
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) break;
    const blocks = (pending + value).split("\n\n");
    pending = blocks.pop();
    for (const data of blocks.map((block) => block.slice("data: ".length))) {
      complete = data === "[DONE]";
      if (complete) break;
      const event = JSON.parse(data);
      if (event.error) throw new Refusal(event.error);
      signal.throwIfAborted(); // a chunk holds many events
      yield event;
    }
  }
  if (!complete) throw new Error("The connection was lost before the text was finished.");
}
