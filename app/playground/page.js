// Makes the page show the state.

import { offerAlternatives } from "./alternatives.js";
import { $, chip, enable, setText } from "./dom.js";
import { isSameModel } from "./models.js";
import { showOutput } from "./output.js";
import { suitDefaults } from "./settings.js";

let shownView = null;
let shownExamples = null;
let shownResult = null;
let frame = null; // the animation frame that will show new tokens

export function showNote({ view, model, status }) {
  const { result } = view.history.current;
  const sentences = [status, model && view.obstacle(model)];
  if (result) sentences.push(...view.notes(result));
  if (result && model && !isSameModel(result.model, model) && !view.obstacle(model)) {
    const name = result.model.model_id;
    sentences.push(view.otherModelNote(name === model.model_id ? `an earlier ${name}` : name, model.model_id));
  }
  setText($("note"), sentences.filter(Boolean).join(" "));
}

/** The parts that change while a result grows. */
function showGrowth(state) {
  cancelAnimationFrame(frame);
  frame = null;
  const { view } = state;
  const { result } = view.history.current;
  showNote(state);
  $("figures").hidden = !result;
  view.showFigures(result);
  showOutput(result, view.draw, view.followsEnd);
}

/** A small model writes thousands of tokens a second, and the page cannot be laid out for each. */
export function showGrowthSoon(state) {
  frame ??= requestAnimationFrame(() => showGrowth(state));
}

function showView(view) {
  document.body.dataset.view = view.name;
  for (const part of document.querySelectorAll("[data-views]")) {
    part.hidden = !part.dataset.views.split(" ").includes(view.name);
  }
  $("main").append(...view.cards.map($)); // so that Tab follows the order on the screen
  setText($("submit-label"), view.submitLabel);
  setText($("submit-keys"), view.submitKeys);
  setText($("output-label"), view.outputLabel);
  $("output").dataset.placeholder = view.outputPlaceholder;
}

/** A view that the model cannot serve is offered only while it holds some of the user's work. */
function showLinks({ views, view: current, model }) {
  for (const view of views) {
    const link = $(`${view.name}-link`);
    link.setAttribute("aria-current", view === current ? "page" : "false");
    if (view === current || !view.history.isEmpty) link.hidden = false;
    else if (model) link.hidden = Boolean(view.obstacle(model));
  }
}

function showExamples({ view, canRead }) {
  const examples = Object.entries(view.examples()).filter(([, text]) => canRead(text));
  if (JSON.stringify(examples) === shownExamples) return;
  shownExamples = JSON.stringify(examples);
  const chips = examples.map(([name, prompt]) => chip(name, () => view.submit(prompt, { prompt })));
  $("examples").replaceChildren(...chips);
  $("examples").hidden = !examples.length;
}

function showPrompt({ view, model }) {
  const { label, placeholder } = view.promptWords(model);
  const { prompt } = view.history.current;
  setText($("prompt-label"), label);
  $("prompt").placeholder = placeholder;
  if ($("prompt").value !== prompt) {
    $("prompt").value = prompt;
    delete $("prompt").dataset.typed;
  }
}

function showButtons({ view: { history }, running }) {
  for (const button of $("actions").querySelectorAll("button")) enable(button, history.current.result);
  enable($("undo"), history.canUndo);
  enable($("redo"), history.canRedo);
  enable($("stop"), running);
  $("output").setAttribute("aria-busy", Boolean(running));
}

export function showAll(state) {
  const { view, model } = state;
  const { result } = view.history.current;
  if (view !== shownView) showView(view);
  shownView = view;
  if (result !== shownResult) {
    offerAlternatives(result?.tokens ?? [], view.pickAlternative);
    $("snippet").hidden = true;
  }
  shownResult = result;
  suitDefaults(model, view.defaults);
  showLinks(state);
  showExamples(state);
  showPrompt(state);
  showButtons(state);
  showGrowth(state);
}
