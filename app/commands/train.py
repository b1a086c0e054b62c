"""Runs a training from the terminal: the loop, what it prints, and what Ctrl-C does."""

import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from types import FrameType

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from app.settings import TrainSettings
from model.backends.devices import resolve_device
from model.errors import UserError
from model.machine import usable_cores
from model.training.folder import CURVE, RunFolder, claim
from model.training.recipe import Recipe
from model.training.start import corpus_of, start
from model.training.state import RunRecord
from model.training.texts import TrainingTexts
from model.training.trainer import Trainer


def train(settings: TrainSettings) -> None:
    torch.set_num_threads(settings.threads or usable_cores())
    with claim(settings.out, settings.resume, settings.overwrite) as folder:
        try:
            trainer = _prepare(settings, folder)
            with _deferred_signals() as signals:
                _introduce(trainer)
                _run(trainer, folder, signals)
        except torch.OutOfMemoryError as error:
            raise UserError("The card ran out of memory: choose a smaller --batch-size or --context.") from error
    record = trainer.record
    out = settings.out
    if record.step < record.recipe.steps:
        print(f"Stopped after step {record.step:,}: run the same command with --resume to go on.")
        sys.exit(128 + signals[0])
    print(f"Wrote {out}, with the losses in {out / CURVE}. Try: gpt2-server serve {shlex.quote(str(out))}")


def _prepare(settings: TrainSettings, folder: RunFolder) -> Trainer:
    values = {field.name: getattr(settings, field.name) for field in fields(Recipe)}
    flags = {name: value for name, value in values.items() if value is not None and value is not False}
    device = resolve_device(settings.device)
    for path in settings.files:
        if path.resolve() in folder.path.resolve().parents:
            raise UserError(f"--out is inside {path}, so the run would be read as text: choose a place outside it.")

    state = folder.resume(flags) if settings.resume else None
    column = state.record.recipe.column if state else settings.column
    reads_tables = state.record.reads_tables if state else True
    reads_examples = state.record.has_examples if state else True
    print("Reading the texts", flush=True)
    with TrainingTexts(settings.files, column, folder.path, reads_tables, reads_examples) as texts:
        if state:
            folder.check_texts(state, texts)
            corpus = corpus_of(state.record, texts, folder.path)
        else:
            state, corpus = start(flags, texts, device, folder.path)
    return Trainer(state, corpus, device)


def _introduce(trainer: Trainer) -> None:
    network = trainer.network
    recipe = trainer.recipe
    corpus = trainer.corpus
    name = recipe.model or f"a new {type(network).__name__}"
    dtype = str(network.compute_dtype).removeprefix("torch.")
    print(f"Training {name} ({network.parameter_count():,} parameters) on {network.device.type} in {dtype}")
    steps = recipe.steps - trainer.record.step
    print(f"{corpus}; {steps:,} steps of {recipe.batch_size} x {corpus.row_length} to go", flush=True)


def _run(trainer: Trainer, folder: RunFolder, signals: list[int]) -> None:
    record = trainer.record
    recipe = trainer.recipe
    if record.step:  # the last save may have been killed between the state and the model
        folder.save(trainer)
    elif recipe.validation:
        trainer.validate()
        _report(record)
    console = Console(stderr=True)
    columns = "Training", BarColumn(), MofNCompleteColumn(), "{task.description}", TimeRemainingColumn()
    with Progress(
        *columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty(), disable=not console.is_terminal
    ) as progress:
        bar = progress.add_task("", total=recipe.steps, completed=record.step)
        saved = record.step
        while record.step < recipe.steps and not signals:
            progress.update(bar, advance=1, description=f"loss {trainer.step():.3f}")
            if record.step % recipe.save_every == 0 or record.step == recipe.steps:
                if recipe.validation:
                    trainer.validate()
                folder.save(trainer)
                saved = record.step
                _report(record)
        if record.step > saved or not saved:
            folder.save(trainer)


def _report(record: RunRecord) -> None:
    """The training loss is the mean of the last few steps."""
    recent = record.losses[-min(record.recipe.save_every, 20) :]
    losses = [f"training loss {sum(recent) / len(recent):.4f}"] if recent else []
    if record.step in record.validation_losses:
        losses.append(f"validation loss {record.validation_losses[record.step]:.4f}")
    print(f"Step {record.step:,}: {', '.join(losses)}", flush=True)


@contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Notes Ctrl-C and SIGTERM in a list, so that a step is never cut in half. A second Ctrl-C ends the run at once."""
    signals: list[int] = []

    def note(number: int, frame: FrameType | None) -> None:
        if signals and number == signal.SIGINT:
            raise KeyboardInterrupt
        signals.append(number)

    before = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield signals
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
