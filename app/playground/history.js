// A view's work, as steps to undo and redo. A step has the `prompt` in the box and the `result` that is shown. In the
// Write view it also has the `start` that the result was written from, and whether that `extendsText`.

const MOST_STEPS = 50;

export class History {
  steps = [{ prompt: "", result: null, start: null }];
  index = 0;

  get current() {
    return this.steps[this.index];
  }

  get canUndo() {
    return this.index > 0;
  }

  get canRedo() {
    return this.index < this.steps.length - 1;
  }

  get isEmpty() {
    return this.steps.every((step) => !step.prompt && !step.result);
  }

  /** Adds a step that differs from the current one by `changes`. Steps that were undone move behind the current one. */
  push(changes) {
    const { current } = this;
    const others = this.steps.filter((step) => step !== current);
    this.steps = [...others, current, { ...current, ...changes }].slice(-MOST_STEPS);
    this.index = this.steps.length - 1;
  }

  undo() {
    if (this.canUndo) this.index -= 1;
  }

  redo() {
    if (this.canRedo) this.index += 1;
  }
}
