// What the buttons and the shortcuts do.

import { closeAlternatives, offerAlternatives } from "./alternatives.js";
import { apiKey, call } from "./api.js";
import { offerCopying } from "./copy.js";
import { $, element } from "./dom.js";
import { Draft } from "./draft.js";
import { EXAMPLES } from "./examples.js";
import { History } from "./history.js";
import { showDraft, showDraftSoon } from "./output.js";
import { clearProblem, showProblem } from "./problem.js";
import { changedSettings, restoreSettings, samplingOptions, suitDefaults } from "./settings.js";
import { loadWork, saveWork } from "./storage.js";

const MODIFIER = /Mac|iPhone|iPad/.test(navigator.platform) ? "⌘" : "Ctrl";
const PATIENCE_MS = 1500; // before the page says that it is waiting

const saved = loadWork();
const history = new History(saved.step);
let running = null; // the AbortController of the request under way
let typedInPrompt = false; // since the page last replaced it, so that the browser has something to undo there

const currentDraft = () => history.current.draft;
const enable = (id, enabled) => $(id).setAttribute("aria-disabled", !enabled); // `disabled` would take the focus away

/** Asks each time, because the server may have been restarted with another model. */
async function loadModel(signal) {
  const model = await call("info", undefined, signal);
  $("model").textContent = `${model.model_id} · ${model.device} · ${model.max_total_tokens} tokens of context`;
  suitDefaults(model);
  $("examples").hidden = !model.has_tokenizer;
  $("prompt-label").textContent = model.has_tokenizer ? "Prompt" : "Prompt, as token ids";
  $("prompt").placeholder = model.has_tokenizer
    ? "Begin a text, and the model will carry on."
    : `This model has no tokenizer. Give it ids, 0 to ${model.vocab_size - 1}, such as 1 2 3.`;
  return model;
}

function contextNote(draft) {
  if (!draft?.request.sliding_window) return "";
  const context = draft.model.max_total_tokens;
  return `The text outgrows the model's context of ${context} tokens, so the model reads only its end.`;
}

function showNote(...sentences) {
  $("note").textContent = [...sentences, contextNote(currentDraft())].filter(Boolean).join(" ");
}

function showStep() {
  const { prompt, draft } = history.current;
  if ($("prompt").value !== prompt) {
    $("prompt").value = prompt;
    typedInPrompt = false;
  }
  closeAlternatives();
  $("snippet").hidden = true;
  for (const control of document.querySelectorAll(".needs-text")) control.disabled = !draft;
  enable("undo", history.canUndo);
  enable("redo", history.canRedo);
  showDraft(draft);
  showNote();
}

function setRunning(controller) {
  running?.abort();
  running = controller;
  enable("stop", running);
  $("output").setAttribute("aria-busy", Boolean(running));
  showDraft(currentDraft());
}

function endingNote(draft, previous) {
  if (draft.text === previous?.text) return "The same text again: a kept seed, or temperature 0, always repeats itself.";
  return draft.finishReason === "stop" ? "The model ended the text. Continue starts a new document." : "";
}

/**
 * Writes from the draft that `findStart` gives, in place of any request under way. Nothing on the page is replaced
 * until the first token is there, so a request that fails loses nothing.
 */
async function run(findStart, changes = {}) {
  const controller = new AbortController();
  const { signal } = controller;
  const previous = currentDraft();
  setRunning(controller);
  clearProblem();
  const patience = setTimeout(() => signal.aborted || showNote("Waiting for the server…"), PATIENCE_MS);
  try {
    const model = await loadModel(signal);
    const options = samplingOptions();
    const start = await (await findStart(model, signal)).forModel(model, signal);
    const draft = start.cut();
    await draft.write(options, signal, () => {
      signal.throwIfAborted();
      if (currentDraft() === draft) return showDraftSoon(draft);
      clearTimeout(patience);
      history.push({ ...changes, start, draft });
      showStep();
      $("text").scrollIntoView({ block: "nearest" });
    });
    setRunning(null);
    showNote(endingNote(draft, previous));
  } catch (error) {
    if (signal.aborted) return;
    setRunning(null);
    showNote();
    showProblem(error);
  }
}

const from = (prompt) => (model, signal) => Draft.begin(model, prompt, $("healing").checked, signal);
const generate = () => run(from($("prompt").value));
const carryOn = () => currentDraft() && run(() => currentDraft().cut());

function stop() {
  if (!running) return;
  setRunning(null);
  showNote("Stopped.");
}

function move(change) {
  setRunning(null);
  change();
  showStep();
}

const undo = () => history.canUndo && move(() => history.undo());
const redo = () => history.canRedo && move(() => history.redo());
/** The second click of a double click would replace what the first has begun. */
const once = (action) => (event) => event.detail > 1 || action();

$("generate").onclick = once(generate);
$("stop").onclick = stop;
$("continue").onclick = once(carryOn);
$("retry").onclick = once(() => run(() => history.current.start));
$("undo").onclick = undo;
$("redo").onclick = redo;
$("edit").onclick = () => {
  move(() => history.push({ prompt: currentDraft().editableText }));
  $("prompt").focus();
};
$("prompt").oninput = () => {
  history.current.prompt = $("prompt").value;
  typedInPrompt = true;
};
$("last-seed").onclick = () => {
  $("seed").value = currentDraft().request.seed;
  showNote("This seed is now kept. Clear it under “Sampling” to draw new ones.");
};
$("settings").onreset = clearProblem;
$("key").oninput = () => apiKey.set($("key").value);
$("key-form").onsubmit = (event) => {
  event.preventDefault();
  clearProblem();
  loadModel().then(() => $("prompt").focus(), showProblem);
};

addEventListener("keydown", (event) => {
  if (event.isComposing) return;
  const hasModifier = event.ctrlKey || event.metaKey;
  const isTyping = event.target === $("prompt") ? typedInPrompt : event.target.matches("input");
  if (event.key === "Escape") {
    ($("alternatives").hidden ? stop : closeAlternatives)();
  } else if (hasModifier && event.key === "Enter") {
    event.preventDefault();
    if (!event.repeat) (event.shiftKey ? carryOn : generate)();
  } else if (hasModifier && event.key.toLowerCase() === "z" && !isTyping) {
    event.preventDefault();
    (event.shiftKey ? redo : undo)();
  }
});

const save = () => saveWork(history.current, changedSettings());
addEventListener("pagehide", save);
document.addEventListener("visibilitychange", save); // a phone may discard a hidden tab without a `pagehide`

for (const [name, prompt] of Object.entries(EXAMPLES)) {
  const onclick = once(() => run(from(prompt), { prompt }));
  $("examples").append(element("button", { className: "chip", onclick }, name));
}
offerAlternatives(currentDraft, (index, pick) => run((_, signal) => currentDraft().branch(index, pick, signal)));
offerCopying(currentDraft);
$("generate").append(element("kbd", { ariaHidden: "true" }, `${MODIFIER} Enter`));
$("key").value = apiKey.get();
restoreSettings(saved.settings);
setRunning(null);
showStep();
loadModel().catch(showProblem);
