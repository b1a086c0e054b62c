"""A run's folder: who may write to it, and in what order."""

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from model.checkpoints.export import move_into_place, write_model
from model.checkpoints.folders import WEIGHTS
from model.checkpoints.generation import GENERATION_CONFIG
from model.errors import UserError
from model.files import staging
from model.training.curve import draw_curve
from model.training.recipe import GivenFlags, flag
from model.training.state import State
from model.training.texts import TrainingTexts
from model.training.trainer import Trainer

STATE = "training.state"  # a suffix that no loader takes for a model
CURVE = "loss.png"
_LEFTOVER = re.compile(r"\..+\.\d+\.partial|\.tmp[^\W_]{6}")  # of a killed save: ours, and safetensors' own


class RunFolder:
    def __init__(self, path: Path, holds_other_run: bool) -> None:
        self.path = path
        self._holds_other_run = holds_other_run

    def resume(self, flags: GivenFlags) -> State:
        """The saved state, provided that every flag given agrees with it."""
        state = State.read(self.path / STATE)
        for name, value in flags.items():
            if value != (saved := getattr(state.record.recipe, name)):
                had = f"no {flag(name)}" if saved is None or saved is False else f"{flag(name)} {saved}"
                raise self._mismatch(f"with {had}: leave that flag out")
        return state

    def check_texts(self, state: State, texts: TrainingTexts) -> None:
        if texts.digest() != state.record.text_digest:
            raise self._mismatch("on other text: give the same files")

    def _mismatch(self, how: str) -> UserError:
        advice = f"or build on its weights with --model {self.path} and a new --out"
        return UserError(f"The run in {self.path} was started {how}, {advice}.")

    def save(self, trainer: Trainer) -> None:
        """The state has its own copy of the weights and goes first, so the model is at most one save behind it."""
        state = trainer.state()
        record = state.record
        with staging(self.path) as stage:
            # Another run stays whole until all of this one is on disk. Our own last state can go at once.
            state.write((stage if self._holds_other_run else self.path) / STATE)
            write_model(trainer.network, record.vocabulary, stage, record.generation_config)
            draw_curve(record, stage / CURVE)
            if self._holds_other_run:
                for name in (WEIGHTS, GENERATION_CONFIG, CURVE):
                    (self.path / name).unlink(missing_ok=True)
                (stage / STATE).replace(self.path / STATE)
                self._holds_other_run = False
            (stage / CURVE).replace(self.path / CURVE)
            move_into_place(stage)


@contextmanager
def claim(path: Path, resume: bool = False, overwrite: bool = False) -> Iterator[RunFolder]:
    """Keeps other runs out of the folder for the length of the block."""
    if resume and overwrite:
        raise UserError("--resume does not go with --overwrite: leave one of them out.")
    with ExitStack() as stack:
        try:
            if not path.exists():
                path.mkdir(parents=True, exist_ok=True)
                stack.callback(_remove_if_empty, path)
            descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
        except OSError as error:
            raise UserError(f"{path} cannot be used as a folder ({error.strerror}): choose another --out.") from error
        if not os.access(path, os.W_OK | os.X_OK):
            raise UserError(f"{path} cannot be written: choose another --out.")
        _lock(descriptor, path)

        names = {entry.name for entry in path.iterdir()}
        leftovers = set(filter(_LEFTOVER.fullmatch, names))
        if STATE in names and not (resume or overwrite):
            raise UserError(f"{path} holds another run: add --resume to go on with it, or --overwrite to replace it.")
        if STATE not in names and resume:
            raise UserError(f"{path} holds no run to resume: check --out, or leave out --resume.")
        if STATE not in names and names - leftovers:
            raise UserError(f"{path} holds files that are not a training run, which are kept: choose a new --out.")
        for name in leftovers:
            if (path / name).is_dir():
                shutil.rmtree(path / name)
            else:
                (path / name).unlink()
        yield RunFolder(path, holds_other_run=overwrite)


def _lock(descriptor: int, path: Path) -> None:
    with suppress(OSError):  # some network file systems have no locks
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise UserError(f"Another run is writing to {path}: wait for it, or choose a new --out.") from error


def _remove_if_empty(path: Path) -> None:
    with suppress(OSError):
        path.rmdir()
