"""The options that change logits before the draw, in transformers' order: bias, penalties, bans.

The host works out which few entries change, and one tensor operation a kind changes them for the whole step. A step
in which no sequence has such an option never comes here.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from app.engine.sequence import Sequence
from model.backends.step import Ints
from model.tokenizers.tokenizer import Vocabulary


class Row(NamedTuple):
    index: int  # type: ignore[assignment]  # in the logits
    sequence: Sequence
    history: Ints  # every token in the window so far


def to_device(array: NDArray[Any], like: Tensor) -> Tensor:
    return torch.from_numpy(array).to(like.device, non_blocking=True)


class Entries:
    """Places in the logits, each with a value."""

    def __init__(self) -> None:
        self.parts: list[tuple[NDArray[Any], ...]] = []

    def add(self, row: int, tokens: ArrayLike, values: ArrayLike) -> None:
        count = np.size(tokens)
        self.parts.append((np.full(count, row), np.asarray(tokens, np.int64), np.full(count, values, np.float32)))

    def tensors(self, logits: Tensor) -> Iterator[tuple[tuple[Tensor, Tensor], Tensor]]:
        """The index and the values; nothing if there are no entries."""
        if self.parts:
            rows, tokens, values = (to_device(np.concatenate(part), logits) for part in zip(*self.parts, strict=True))
            yield (rows, tokens), values


def repeating_tokens(history: Ints, size: int) -> Ints:
    """The tokens that would complete an n-gram of this size for the second time."""
    starts = np.arange(max(len(history) - size + 1, 0))
    for offset in range(size - 1):
        if not len(starts):
            break
        starts = starts[history[starts + offset] == history[offset - size + 1]]
    return history[starts + size - 1]


class Bans:
    """The tokens that a row may not draw."""

    def __init__(self, vocabulary: Vocabulary | None, vocab_size: int) -> None:
        self.vocabulary, self.vocab_size = vocabulary, vocab_size
        self.eos_ids = [] if vocabulary is None or vocabulary.eos_id is None else [vocabulary.eos_id]

    @cached_property
    def _by_piece(self) -> tuple[list[bytes], NDArray[np.intp]]:
        """Every token's bytes in order, and their ids. A special token spells nothing."""
        assert self.vocabulary
        special = {token.id for token in self.vocabulary.added if token.special}
        pieces = [b"" if id in special else piece for id, piece in enumerate(self.vocabulary.pieces)]
        ids = sorted(range(len(pieces)), key=pieces.__getitem__)
        return [pieces[id] for id in ids], np.array(ids)

    def _not_beginning_with(self, start: bytes) -> NDArray[np.intp]:
        pieces, ids = self._by_piece
        first, end = bisect_left(pieces, start), bisect_right(pieces, start, key=lambda piece: piece[: len(start)])
        return np.concatenate([ids[:first], ids[end:]])

    def of(self, row: Row) -> NDArray[np.intp]:
        """Never the whole vocabulary: where the options would leave nothing to draw, only healing holds."""
        sequence, options = row.sequence, row.sequence.request.options
        drawn, unwanted = len(row.history) - len(sequence.prompt), []
        if options.no_repeat_ngram_size:
            unwanted += repeating_tokens(row.history, options.no_repeat_ngram_size).tolist()
        if sequence.generated + drawn < options.min_tokens:
            unwanted += self.eos_ids + options.stop_token_ids
        unfit = self._not_beginning_with(sequence.healed) if sequence.healed and not drawn else np.empty(0, np.intp)
        banned = np.concatenate([unfit, np.array(unwanted, np.intp)])
        return unfit if len(banned) >= self.vocab_size and len(np.unique(banned)) == self.vocab_size else banned


def edit_logits(logits: Tensor, rows: list[Row], bans: Bans) -> None:
    biases, repetitions, costs, masks = Entries(), Entries(), Entries(), Entries()
    for row in rows:
        sequence, options = row.sequence, row.sequence.request.options
        if sequence.biases:
            biases.add(row.index, *sequence.biases)
        if options.repetition_penalty != 1:
            repetitions.add(row.index, row.history, options.repetition_penalty)
        if options.presence_penalty or options.frequency_penalty:  # these count only generated tokens
            output = row.history[max(len(sequence.prompt) - sequence.generated, 0) :]
            tokens, counts = np.unique(output, return_counts=True)
            costs.add(row.index, tokens, options.presence_penalty + options.frequency_penalty * counts)
        if len(banned := bans.of(row)):
            masks.add(row.index, banned, -np.inf)

    for index, bias in biases.tensors(logits):
        logits[index] += bias
    for index, penalty in repetitions.tensors(logits):  # a token that is listed twice gets the same value twice
        seen = logits[index]
        logits[index] = torch.where(seen < 0, seen * penalty, seen / penalty)
    for index, cost in costs.tensors(logits):
        logits[index] -= cost
    for index, ban in masks.tensors(logits):
        logits[index] = ban
