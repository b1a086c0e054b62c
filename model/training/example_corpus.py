"""The tokens of a run that learns from examples: split, kept on disk, and padded into batches."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import numpy as np
import torch
from numpy.typing import NDArray

from model.data.dataset import InputsAndTargets
from model.errors import UserError
from model.files import writing
from model.training.chat import ChatEncoder, ChatTokens
from model.training.corpus import NOT_LEARNED, evenly_spread, mapped
from model.training.recipe import Recipe
from model.training.texts import TrainingTexts, naming_example

_TOKEN = np.dtype([("id", np.uint32), ("learned", np.bool_)])
_SPAN = np.dtype([("start", np.int64), ("stop", np.int64)])  # of a sequence, among the tokens

log = logging.getLogger("gpt2")


class ExampleCorpus:
    """A row of a batch is one sequence from its start, as the server will see it. Each input's last are held out.

    The arrays are mapped from files with no name in `folder`, which the system deletes when the run ends.
    """

    def __init__(self, texts: TrainingTexts, encoder: ChatEncoder, recipe: Recipe, folder: Path) -> None:
        self.recipe = recipe
        self.row_length = 0  # of the longest sequence
        with (
            writing(folder),
            TemporaryFile(dir=folder) as tokens,
            TemporaryFile(dir=folder) as training,
            TemporaryFile(dir=folder) as validation,
        ):
            for path, count, examples in texts.examples():
                kept = count - int(count * recipe.validation)
                for number, example in enumerate(examples):
                    with naming_example(example, path):
                        for sequence in encoder.encode(example):
                            self._add(sequence, tokens, training if number < kept else validation)
            self._tokens = mapped(tokens, _TOKEN)
            self.training = mapped(training, _SPAN)
            self.validation = mapped(validation, _SPAN)
        self._check(encoder)
        self._epoch = -1
        self._order: NDArray[np.int64] = np.empty(0, np.int64)

    def _add(self, sequence: ChatTokens, tokens: IO[bytes], spans: IO[bytes]) -> None:
        start = tokens.tell() // _TOKEN.itemsize
        tokens.write(np.array(list(zip(sequence.ids, sequence.learned, strict=True)), _TOKEN).tobytes())
        spans.write(np.array((start, start + len(sequence.ids)), _SPAN).tobytes())
        self.row_length = max(self.row_length, len(sequence.ids))

    def _check(self, encoder: ChatEncoder) -> None:
        context = f"the context of {self.recipe.context:,} tokens"
        if not len(self.training):
            raise UserError(
                f"No example to train on fits {context} (the longest has {encoder.longest:,}): "
                "shorten them, or give a larger --context."
            )
        if encoder.too_long:
            message = "Responses left out because they do not fit %s with their prompt: %d. The longest needs %d."
            log.warning(message, context, encoder.too_long, encoder.longest)
        if encoder.shortened:
            log.warning("Responses learned without their oldest turns, to fit %s: %d.", context, encoder.shortened)
        if self.recipe.validation and not len(self.validation):
            raise UserError("There are too few examples to hold some out: give more, or --validation 0.")

    def __str__(self) -> str:
        return f"{len(self.training):,} examples and {len(self.validation):,} held out, learning only the responses"

    def training_batch(self, random: np.random.Generator, step: int) -> InputsAndTargets:
        """The sequences come in epochs, each in an order of its own. So the step decides, and not `random`."""
        size = self.recipe.batch_size
        return self._batch([self._span_at(position) for position in range(step * size, (step + 1) * size)])

    def _span_at(self, position: int) -> np.void:
        epoch, index = divmod(position, len(self.training))
        if epoch != self._epoch:
            seed = np.random.SeedSequence(self.recipe.seed, spawn_key=[epoch])
            self._order = np.random.default_rng(seed).permutation(len(self.training))
            self._epoch = epoch
        span: np.void = self.training[self._order[index]]
        return span

    def validation_batches(self) -> Iterator[InputsAndTargets]:
        for indices in evenly_spread(len(self.validation), self.recipe):
            yield self._batch([self.validation[index] for index in indices])

    def _batch(self, spans: Sequence[np.void]) -> InputsAndTargets:
        """The padding comes last, where no token attends to it."""
        rows = [self._tokens[span["start"] : span["stop"]] for span in spans]
        inputs = np.zeros((len(rows), max(map(len, rows)) - 1), np.int64)
        targets = np.full_like(inputs, NOT_LEARNED)
        for number, row in enumerate(rows):
            ids = row["id"].astype(np.int64)
            inputs[number, : len(row) - 1] = ids[:-1]
            targets[number, : len(row) - 1] = np.where(row["learned"], ids, NOT_LEARNED)[1:]
        return torch.from_numpy(inputs), torch.from_numpy(targets)
