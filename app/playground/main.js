// What the buttons and the shortcuts do.

import { closeAlternatives } from "./alternatives.js";
import { apiKey } from "./api.js";
import { offerCopying } from "./copy.js";
import { $, onClick } from "./dom.js";
import { clearProblem } from "./problem.js";
import { changedSettings, restoreSettings } from "./settings.js";
import { loadWork, saveWork } from "./storage.js";
import { ChatView } from "./view-chat.js";
import { ScoreView } from "./view-score.js";
import { WriteView } from "./view-write.js";
import { change, currentResult, run, showStatus, state, stop } from "./workspace.js";

const write = new WriteView();
const chat = new ChatView();
state.views = [write, new ScoreView(write), chat];

const submit = () => state.view.submit($("prompt").value);
const undo = () => state.view.history.canUndo && change(() => state.view.history.undo());
const redo = () => state.view.history.canRedo && change(() => state.view.history.redo());

/** Does one thing at a time, so that closing something never stops a text. */
function escape() {
  if (!$("alternatives").hidden) closeAlternatives();
  else if (!$("snippet").hidden) $("snippet").hidden = true;
  else stop();
}

function openViewOfAddress() {
  change(() => (state.view = state.views.find((view) => `#${view.name}` === location.hash) ?? write));
  run();
}

onClick($("submit"), submit);
onClick($("continue"), () => write.carryOn());
onClick($("retry"), () => state.view.retry());
onClick($("edit"), () => write.edit());
onClick($("new-chat"), () => chat.clear());
$("stop").onclick = stop;
$("undo").onclick = undo;
$("redo").onclick = redo;
$("last-seed").onclick = () => {
  $("seed").value = currentResult().request.seed;
  showStatus("This seed is now kept. Clear it under “Sampling” to draw new ones.");
};
$("prompt").oninput = () => {
  state.view.history.current.prompt = $("prompt").value;
  $("prompt").dataset.typed = ""; // until the page replaces the text, the browser has something to undo there
  showStatus(state.status);
};
$("picker").onchange = () => {
  state.modelName = $("picker").value;
  state.view.modelPicked();
};
$("tint").oninput = () => $("output").classList.toggle("untinted", !$("tint").checked);
$("format").onchange = clearProblem;
$("settings").onreset = clearProblem;
$("key").oninput = () => apiKey.set($("key").value);
$("key-form").onsubmit = (event) => {
  event.preventDefault();
  run();
};

addEventListener("keydown", (event) => {
  if (event.isComposing) return;
  const hasModifier = event.ctrlKey || event.metaKey;
  const isInPrompt = event.target === $("prompt");
  const isTyping = isInPrompt ? "typed" in event.target.dataset : event.target.matches("input, textarea");
  // A phone's keyboard has no Shift-Enter for a new line.
  const sendsMessage = state.view === chat && isInPrompt && !event.shiftKey && !matchMedia("(pointer: coarse)").matches;
  if (event.key === "Escape") {
    escape();
  } else if (event.key === "Enter" && (hasModifier || sendsMessage)) {
    event.preventDefault();
    if (event.repeat) return;
    if (event.shiftKey && state.view === write) write.carryOn();
    else submit();
  } else if (hasModifier && event.key.toLowerCase() === "z" && !isTyping) {
    event.preventDefault();
    (event.shiftKey ? redo : undo)();
  }
});

const save = () => saveWork(state.views, { modelName: state.modelName, settings: changedSettings() });
addEventListener("beforeunload", (event) => {
  if (!save()) event.preventDefault(); // the browser then asks before it leaves
});
document.addEventListener("visibilitychange", save); // a phone may discard a hidden tab without unloading it
addEventListener("pagehide", save);
addEventListener("hashchange", openViewOfAddress);

const { modelName = null, settings = {} } = loadWork(state.views);
state.modelName = modelName;
restoreSettings(settings);
offerCopying(currentResult, showStatus);
$("key").value = apiKey.value;
openViewOfAddress();
$("prompt").focus({ preventScroll: true });
