"""The processors that make tokens more or less likely."""

from abc import abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from model import limits
from model.backends.step import Floats, Ints
from model.engine.logits_processors.base import LogitsProcessor
from model.engine.logits_processors.edits import LogitEdits
from model.engine.logits_processors.token_table import TokenCounts, TokenTable
from model.engine.model_info import ModelInfo
from model.engine.sequence import Sequence
from model.engine.slots import Indices


class LogitBias(LogitsProcessor):
    def __init__(self, slots: int, model: ModelInfo) -> None:
        self.biases = TokenTable(slots, limits.BIASES)

    def start(self, slot: int, sequence: Sequence) -> bool:
        biases = sequence.request.params.logit_bias
        if biases:
            self.biases.fill(slot, list(biases), list(biases.values()))
        return bool(biases)

    def apply(self, edits: LogitEdits, rows: Indices, slots: Indices) -> None:
        edits.add(rows, *self.biases.of(slots))


class CountingProcessor(LogitsProcessor):
    """Gives each token a value that depends on how often it has come."""

    seen: TokenCounts

    @abstractmethod
    def values_for(self, slots: Indices | int, counts: NDArray[Any]) -> Floats:
        """A count of 0 has to give the neutral value."""

    def count_text(self, slot: int, text: Ints) -> None:
        counts = self.seen.count_text(slot, text)
        self.seen.values[slot, : len(counts)] = self.values_for(slot, counts)

    def append(self, slots: Indices, tokens: Ints) -> None:
        self._refresh(slots, self.seen.increment(slots, tokens))

    def retract(self, slots: Indices, tokens: Ints) -> None:
        self._refresh(slots, self.seen.decrement(slots, tokens))

    def _refresh(self, slots: Indices, columns: Indices) -> None:
        self.seen.values[slots, columns] = self.values_for(slots, self.seen.counts[slots, columns])


class RepetitionPenalty(CountingProcessor):
    """transformers' penalty, for any token of the prompt or the output."""

    def __init__(self, slots: int, model: ModelInfo) -> None:
        self.seen = TokenCounts(slots, model.context, model.vocab_size, neutral=1)
        self.penalties = np.ones(slots, np.float32)

    def start(self, slot: int, sequence: Sequence) -> bool:
        penalty = sequence.request.params.repetition_penalty
        if penalty == 1:
            return False
        self.penalties[slot] = penalty
        self.count_text(slot, sequence.window.tokens)
        return True

    def values_for(self, slots: Indices | int, counts: NDArray[Any]) -> Floats:
        return np.where(counts > 0, self.penalties[slots], 1)

    def apply(self, edits: LogitEdits, rows: Indices, slots: Indices) -> None:
        edits.penalize(rows, *self.seen.of(slots))


class OutputPenalties(CountingProcessor):
    """OpenAI's presence and frequency penalties, which count only generated tokens."""

    def __init__(self, slots: int, model: ModelInfo) -> None:
        self.seen = TokenCounts(slots, model.context, model.vocab_size)
        self.presence = np.zeros(slots)
        self.frequency = np.zeros(slots)

    def start(self, slot: int, sequence: Sequence) -> bool:
        params = sequence.request.params
        if not (params.presence_penalty or params.frequency_penalty):
            return False
        self.presence[slot] = params.presence_penalty
        self.frequency[slot] = params.frequency_penalty
        tokens = sequence.window.tokens
        self.count_text(slot, tokens[max(len(tokens) - sequence.generated, 0) :])
        return True

    def values_for(self, slots: Indices | int, counts: NDArray[Any]) -> Floats:
        penalties = self.presence[slots] * (counts > 0) + self.frequency[slots] * counts
        return np.asarray(-penalties, np.float32)

    def apply(self, edits: LogitEdits, rows: Indices, slots: Indices) -> None:
        edits.add(rows, *self.seen.of(slots))
