// What a view gives the page. The views share its controls, and each keeps its own work.

import { $ } from "./dom.js";
import { History } from "./history.js";
import { run } from "./workspace.js";

const MODIFIER = /Mac|iPhone|iPad/.test(navigator.platform) ? "⌘" : "Ctrl";

/**
 * Besides what is here, a view has its `name`, its labels, the class of its `Result`, and these:
 *
 * - `submit(text, changes)` runs a request for a text. `changes` go into the new step.
 * - `draw(output, result, isNew)` and `showFigures(result)` show a result, as often as it grows.
 * - `notes(result)` are sentences about it, and `otherModelNote(theirs, chosen)` is one for when the model has changed.
 */
export class View {
  history = new History();
  cards = ["compose", "result"];
  defaults = {}; // of the sampling settings
  followsEnd = true;
  pickAlternative = null;
  submitKeys = `${MODIFIER} Enter`;
  waitingNote = "Waiting for the server…";

  get result() {
    return this.history.current.result;
  }

  /** Why the model cannot serve this view, or "" if it can. */
  obstacle(model) {
    if (model.model_pipeline_tag === "text-generation") return "";
    return `${model.model_id} is a classifier, which can neither write nor score. It answers on /classify.`;
  }

  /** For a request that gave the same text as the one before it. */
  repeatNote(request, previous) {
    if (request.temperature === 0) return "The same text again: temperature 0 always repeats itself.";
    if (request.seed === previous.seed) return "The same text again: a kept seed always repeats itself.";
    return "The same text again, even with a new seed.";
  }

  examples() {
    return {};
  }

  modelPicked() {
    run();
  }

  bringIntoSight() {
    $("result").scrollIntoView({ block: "nearest" });
  }
}
