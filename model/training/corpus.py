"""The tokens of a run: split, kept on disk, and cut into batches."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray

from model.data.dataset import InputsAndTargets, WindowDataset
from model.data.documents import separator_of, stream_tokens
from model.errors import UserError
from model.files import writing
from model.tokenizers.tokenizer import Tokenizer
from model.training.recipe import Recipe
from model.training.texts import TrainingTexts

NOT_LEARNED = -100  # as a target. PyTorch's losses ignore it


class Corpus:
    """The end of each input is held out. The two parts are separate arrays, so no window reaches across.

    The arrays are mapped from files with no name in `folder`, which the system deletes when the run ends.
    """

    def __init__(self, texts: TrainingTexts, tokenizer: Tokenizer, recipe: Recipe, folder: Path) -> None:
        self.recipe = recipe
        self.row_length = recipe.context
        self._tokenizer = tokenizer
        self._dtype = np.dtype(np.uint16 if tokenizer.size <= 2**16 else np.uint32)
        with writing(folder), TemporaryFile(dir=folder) as training, TemporaryFile(dir=folder) as validation:
            count = sum(self._add(stream_tokens(each, tokenizer), training, validation) for each in texts.inputs())
            self.training = mapped(training, self._dtype)
            self.validation = mapped(validation, self._dtype)
        if recipe.validation and min(len(self.training), len(self.validation)) < 2:
            raise UserError(f"{count} tokens are too few to hold some out: give more text, or --validation 0.")
        self._windows = WindowDataset(self.training, recipe.context, stride=1)

    def _add(self, tokens: Iterator[list[int]], training: IO[bytes], validation: IO[bytes]) -> int:
        """Writes one input's tokens for training, then moves the last of them to validation. Returns their count."""
        self._separate(training)
        count = 0
        for ids in tokens:
            training.write(np.array(ids, self._dtype).tobytes())
            count += len(ids)
        if held_out := int(count * self.recipe.validation):
            end = training.seek(-held_out * self._dtype.itemsize, os.SEEK_END)
            self._separate(validation)
            shutil.copyfileobj(training, validation)
            training.truncate(training.seek(end))
        return count

    def _separate(self, file: IO[bytes]) -> None:
        if file.tell():
            file.write(np.array(separator_of(self._tokenizer), self._dtype).tobytes())

    def __str__(self) -> str:
        return f"{len(self.training):,} tokens and {len(self.validation):,} held out"

    def training_batch(self, random: np.random.Generator, step: int) -> InputsAndTargets:
        return _batch(self._windows, random.integers(len(self._windows), size=self.recipe.batch_size).tolist())

    def validation_batches(self) -> Iterator[InputsAndTargets]:
        """Of adjoining windows."""
        windows = WindowDataset(self.validation, self.recipe.context)
        for indices in evenly_spread(len(windows), self.recipe):
            yield _batch(windows, indices)


def mapped(file: IO[bytes], dtype: np.dtype[Any]) -> NDArray[Any]:
    file.flush()
    return np.memmap(file, dtype, mode="r") if file.tell() else np.empty(0, dtype)


def evenly_spread(total: int, recipe: Recipe) -> Iterator[list[int]]:
    """The rows of each batch of a validation: all that there are, or always the same ones."""
    count = min(total, recipe.validation_batches * recipe.batch_size)
    chosen = [index * total // count for index in range(count)]
    for first in range(0, count, recipe.batch_size):
        yield chosen[first : first + recipe.batch_size]


def _batch(windows: WindowDataset, indices: list[int]) -> InputsAndTargets:
    inputs, targets = zip(*(windows[index] for index in indices), strict=True)
    return torch.stack(inputs), torch.stack(targets)
