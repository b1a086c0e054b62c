"""A short list of tokens for each slot, with a value for each token: the state of most processors."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from model.backends.step import Floats, Ints
from model.engine.slots import Indices


class TokenTable:
    """Past the end of a slot's list stands token 0 with the `neutral` value, which does nothing."""

    def __init__(self, slots: int, most_tokens: int, neutral: float = 0) -> None:
        self.neutral = neutral
        self.tokens = np.zeros((slots, most_tokens), np.int32)
        self.values = (
            np.full((slots, most_tokens), neutral, np.float32) if neutral else np.zeros_like(self.tokens, np.float32)
        )
        self.sizes = np.zeros(slots, np.intp)

    def fill(self, slot: int, tokens: Ints | list[int], values: ArrayLike) -> None:
        size = len(tokens)
        self.tokens[slot, size : self.sizes[slot]] = 0
        self.values[slot, size : self.sizes[slot]] = self.neutral
        self.tokens[slot, :size] = tokens
        self.values[slot, :size] = values
        self.sizes[slot] = size

    def of(self, slots: Indices) -> tuple[Ints, Floats]:
        """The tokens and their values, both [slots, the longest list among them]."""
        longest = self.sizes[slots].max()
        return self.tokens[slots, :longest], self.values[slots, :longest]


class TokenCounts(TokenTable):
    """Lists each distinct token of a text once, and counts it."""

    def __init__(self, slots: int, context: int, vocab_size: int, neutral: float = 0) -> None:
        super().__init__(slots, context, neutral)
        self.counts = np.zeros((slots, context), np.int32)
        # A token's place in its slot's list, counted from 1, or 0 if it is not there.
        self.places = np.zeros((slots, vocab_size), np.min_scalar_type(context))

    def count_text(self, slot: int, text: Ints) -> NDArray[np.intp]:
        """Starts the slot afresh. Returns the counts of its tokens, whose values the caller sets."""
        size = self.sizes[slot]
        self.places[slot, self.tokens[slot, :size]] = 0
        self.counts[slot, :size] = 0
        tokens, counts = np.unique(text, return_counts=True)
        self.fill(slot, tokens, self.neutral)
        self.places[slot, tokens] = np.arange(1, len(tokens) + 1)
        self.counts[slot, : len(tokens)] = counts
        return counts

    def increment(self, slots: Indices, tokens: Ints) -> Indices:
        """Returns each token's column."""
        places = self.places[slots, tokens]
        is_new = places == 0
        self.sizes[slots] += is_new
        places = np.where(is_new, self.sizes[slots], places)
        columns = places - 1
        self.places[slots, tokens] = places
        self.tokens[slots, columns] = tokens
        self.counts[slots, columns] += 1
        return columns

    def decrement(self, slots: Indices, tokens: Ints) -> Indices:
        """Undoes the latest `increment`, so a token that goes is the last of its list. Returns each token's column."""
        columns = self.places[slots, tokens].astype(np.intp) - 1
        self.counts[slots, columns] -= 1
        is_gone = self.counts[slots, columns] == 0
        self.sizes[slots] -= is_gone
        self.places[slots[is_gone], tokens[is_gone]] = 0
        return columns
