// The user's work, as steps to undo and redo. A step has the prompt, a draft, and the `start` that it was written from.

const MOST_STEPS = 50;

export class History {
  #steps;
  #index = 0;

  constructor(first) {
    this.#steps = [{ prompt: "", draft: null, start: null, ...first }];
  }

  get current() {
    return this.#steps[this.#index];
  }

  get canUndo() {
    return this.#index > 0;
  }

  get canRedo() {
    return this.#index < this.#steps.length - 1;
  }

  /** Adds a step that differs from the current one by `changes`. */
  push(changes) {
    const earlier = this.#steps.slice(0, this.#index + 1);
    this.#steps = [...earlier, { ...this.current, ...changes }].slice(-MOST_STEPS);
    this.#index = this.#steps.length - 1;
  }

  undo() {
    if (this.canUndo) this.#index -= 1;
  }

  redo() {
    if (this.canRedo) this.#index += 1;
  }
}
