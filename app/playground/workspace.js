// The page's state, and the only ways to change it: `run` for a request, and `change` for anything else.

import { isSameModel, loadModel, loadReadabilityTest } from "./models.js";
import { showAll, showGrowthSoon, showNote } from "./page.js";
import { clearProblem, hideKeyForm, showProblem } from "./problem.js";

const PATIENCE_MS = 1500; // of silence, before the page says that it is waiting

export const state = {
  views: [], // each has its own `history`
  view: null,
  modelName: null, // that the user chose
  model: null, // its /info, once that has come
  canRead: () => true, // whether it knows every character of a text
  running: null, // the AbortController of the request under way
  status: "", // what has just happened
};

export const currentResult = () => state.view.history.current.result;

export function showStatus(status) {
  state.status = status;
  showNote(state);
}

/** Ends any request under way, which keeps the text that it has written, and shows what `action` makes of the state. */
export function change(action) {
  state.running?.abort();
  state.running = null;
  state.status = "";
  action();
  showAll(state);
}

/** Asks before each request, because the server may have been restarted with other models. Returns a note if so. */
async function updateModel(signal) {
  const model = await loadModel(state.modelName, signal);
  if (!state.model || !isSameModel(model, state.model)) state.canRead = await loadReadabilityTest(model, signal);
  const isGone = state.modelName !== null && state.modelName !== model.model_id;
  const note = isGone ? `The server no longer has ${state.modelName}, so the model is now ${model.model_id}.` : "";
  state.model = model;
  state.modelName = model.model_id;
  hideKeyForm();
  showAll(state);
  return note;
}

/** Returns a function to call whenever the server is heard from, and the timer that watches for its silence. */
function watchForSilence(waitingNote) {
  let heardAt = performance.now();
  const timer = setInterval(() => {
    if (performance.now() - heardAt > PATIENCE_MS) showStatus(waitingNote);
  }, PATIENCE_MS / 5);
  function heard() {
    heardAt = performance.now();
    if (state.status === waitingNote) showStatus("");
  }
  return { heard, timer };
}

async function perform(request, signal, heard) {
  const { view, model } = state;
  const obstacle = view.obstacle(model);
  if (obstacle) throw new Error(obstacle);
  const previous = currentResult();
  for await (const changes of request(model, signal)) {
    heard();
    if (currentResult() === changes.result) {
      showGrowthSoon(state);
    } else {
      view.history.push(changes);
      showAll(state);
      view.bringIntoSight();
    }
  }
  return currentResult().text === previous?.text ? view.repeatNote(currentResult().request, previous.request) : "";
}

/**
 * Runs a request in place of any under way, or with none, only reads the model again. `request(model, signal)` yields
 * the fields of a new step, and again each time that its result grows. Nothing on the page is replaced before the
 * first of these, so a request that fails loses nothing.
 */
export async function run(request) {
  const controller = new AbortController();
  const { signal } = controller;
  change(() => (state.running = controller));
  clearProblem();
  const { heard, timer } = watchForSilence(state.view.waitingNote);
  signal.onabort = () => clearInterval(timer); // `change` aborts a request that has finished, too
  try {
    const modelNote = await updateModel(signal);
    const repeatNote = request ? await perform(request, signal, heard) : "";
    signal.throwIfAborted(); // or this would end the request that has taken its place
    change(() => (state.status = modelNote || repeatNote));
  } catch (error) {
    if (signal.aborted) return;
    change(() => showProblem(error));
  }
}

export function stop() {
  if (state.running) change(() => (state.status = "Stopped."));
}
