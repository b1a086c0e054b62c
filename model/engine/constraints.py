"""A sequence's progress through its grammar."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from model.engine.grammar_errors import NO_TOKEN, cause_of

if TYPE_CHECKING:
    from llguidance import LLMatcher

Bitmask = NDArray[np.uint8]  # a bit for each token, the lowest first

MOST_GUESSES = 16


def bitmask_of(tokens: NDArray[np.int32] | list[int] | slice, vocab_size: int) -> Bitmask:
    allowed = np.zeros(vocab_size, np.bool_)
    allowed[tokens] = True
    return np.packbits(allowed, bitorder="little")


class Constraint:
    """`mask` always has the tokens that may come next, unless the text is `done`."""

    def __init__(self, compiled: "LLMatcher", real_tokens: Bitmask, unwanted: Bitmask | None) -> None:
        """The `unwanted` tokens are allowed only where nothing else is."""
        self.matcher = compiled.deep_copy()
        self.real_tokens = real_tokens
        self.unwanted = unwanted
        self.mask = real_tokens
        self.earlier_masks: list[Bitmask] = []
        self.tokens: list[int] = []
        # A guess is appended three times: to check it, to edit its row, and when it is drawn. Its mask is kept.
        self.guessed_masks: dict[tuple[int, ...], Bitmask] = {}
        self.guessed_from = 0  # where in `tokens` those guesses begin
        self.done = False
        self.error: str | None = None
        self._compute_mask()

    def allows(self, token: int) -> bool:
        return bool(self.mask[token // 8] >> token % 8 & 1)

    def append(self, token: int) -> None:
        self.earlier_masks = [*self.earlier_masks[-MOST_GUESSES:], self.mask]
        self.tokens.append(token)
        self.matcher.consume_token(token)
        if self.guessed_masks:
            guessed = tuple(self.tokens[self.guessed_from :])
            if guessed in self.guessed_masks:
                self.mask = self.guessed_masks[guessed]
                return
        self._compute_mask()
        self.done = self.matcher.is_stopped() or self.error is not None

    def retract(self) -> None:
        self.matcher.rollback(1)
        self.tokens.pop()
        self.mask = self.earlier_masks.pop()
        self.done = False
        self.error = None

    def _compute_mask(self) -> None:
        mask = self.real_tokens
        if not self.matcher.is_stopped() or not self.tokens:
            mask = mask & np.frombuffer(self.matcher.compute_bitmask(), np.uint8, len(mask))
        if self.unwanted is not None and (mask & ~self.unwanted).any():
            mask = mask & ~self.unwanted
        if self.matcher.is_error():
            self.error = cause_of(self.matcher.get_error())
        elif not mask.any() and not (self.matcher.is_stopped() and self.tokens):
            self.error = NO_TOKEN
        self.mask = mask if mask.any() else self.real_tokens  # a row always needs a token to draw

    def guesses(self, candidates: list[int], most: int) -> list[int]:
        """The tokens that the grammar forces, which cannot miss; or else the candidates that it allows.

        None of them completes the text, so that no row is computed past its end.
        """
        guesses = []
        self.guessed_masks = {}
        self.guessed_from = len(self.tokens)
        for token in self.matcher.compute_ff_tokens()[: min(most, MOST_GUESSES)] or candidates[:MOST_GUESSES]:
            if not self.allows(token):
                break
            self.append(token)
            if self.done:
                self.retract()
                break
            guesses.append(token)
            self.guessed_masks[tuple(guesses)] = self.mask
        for _ in guesses:
            self.retract()
        return guesses
