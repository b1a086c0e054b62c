// Keeps the current step and the settings through a reload, or a visit to another page. Each tab has its own.

import { Draft } from "./draft.js";

const KEY = "gpt2-server.work";

const revive = (fields) => fields && new Draft(fields.model, fields.prompt, fields);

export function loadWork() {
  const { prompt = "", draft = null, start = null, settings = {} } = JSON.parse(sessionStorage.getItem(KEY) ?? "{}");
  return { step: { prompt, draft: revive(draft), start: revive(start) }, settings };
}

export function saveWork({ prompt, draft, start }, settings) {
  try {
    sessionStorage.setItem(KEY, JSON.stringify({ prompt, draft, start, settings }));
  } catch {
    // A browser stores about 5 MB, which is 10,000 tokens with their alternatives. The text itself is far smaller.
    const flat = { draft: draft?.flattened(), start: start?.flattened() };
    sessionStorage.setItem(KEY, JSON.stringify({ prompt, ...flat, settings }));
  }
}
