"""The processors that rule tokens out."""

from bisect import bisect_left, bisect_right
from functools import cached_property

import numpy as np

from model import limits
from model.backends.step import Ints
from model.engine.logits_processors.base import LogitsProcessor
from model.engine.logits_processors.edits import LogitEdits
from model.engine.logits_processors.token_table import TokenTable
from model.engine.model_info import ModelInfo
from model.engine.sequence import Sequence
from model.engine.slots import Indices

Context = tuple[int, ...]  # an n-gram without its last token


class Ngrams:
    """Which tokens have followed each context in one text."""

    def __init__(self, size: int, text: list[int]) -> None:
        self.length = size - 1  # of a context
        self.followers: dict[Context, list[int]] = {}
        self.contexts: list[Context] = [()]  # the one before each token of the text, and the one at its end
        for token in text:
            self.append(token)

    def append(self, token: int) -> None:
        context = self.contexts[-1]
        if len(context) == self.length:
            self.followers.setdefault(context, []).append(token)
            self.contexts.append((*context, token)[1:])
        else:
            self.contexts.append((*context, token))

    def retract(self) -> None:
        self.contexts.pop()
        if len(context := self.contexts[-1]) == self.length:
            self.followers[context].pop()


class NoRepeatNgram(LogitsProcessor):
    """Bans the tokens that would complete an n-gram for the second time."""

    def __init__(self, slots: int, model: ModelInfo) -> None:
        self.context = model.context
        self.ngrams: dict[int, Ngrams] = {}  # by slot

    def start(self, slot: int, sequence: Sequence) -> bool:
        size = sequence.request.params.no_repeat_ngram_size
        if not 0 < size < self.context:
            self.ngrams.pop(slot, None)
            return False
        self.ngrams[slot] = Ngrams(size, sequence.window.tokens.tolist())
        return True

    def append(self, slots: Indices, tokens: Ints) -> None:
        for slot, token in zip(slots.tolist(), tokens.tolist(), strict=True):
            self.ngrams[slot].append(token)

    def retract(self, slots: Indices, tokens: Ints) -> None:
        for slot in slots.tolist():
            self.ngrams[slot].retract()

    def apply(self, edits: LogitEdits, rows: Indices, slots: Indices) -> None:
        banned: list[int] = []
        counts = []
        for slot in slots.tolist():
            ngrams = self.ngrams[slot]
            followers = ngrams.followers.get(ngrams.contexts[-1], ())
            banned += followers
            counts.append(len(followers))
        if banned:
            edits.ban(rows.repeat(counts), np.array(banned, np.int32))


class FirstTokensProcessor(LogitsProcessor):
    """Edits only a sequence's first few draws."""

    def __init__(self, slots: int, model: ModelInfo) -> None:
        self.model = model
        self.draws_left = np.zeros(slots, np.int64)

    def append(self, slots: Indices, tokens: Ints) -> None:
        self.draws_left[slots] -= 1

    def retract(self, slots: Indices, tokens: Ints) -> None:
        self.draws_left[slots] += 1

    def finished(self, slots: Indices) -> Indices:
        return slots[self.draws_left[slots] <= 0]


class MinTokens(FirstTokensProcessor):
    """Bans every token that would end the text."""

    def __init__(self, slots: int, model: ModelInfo) -> None:
        super().__init__(slots, model)
        self.ends = TokenTable(slots, len(model.end_ids) + limits.STOPS)

    def start(self, slot: int, sequence: Sequence) -> bool:
        params = sequence.request.params
        if params.min_tokens <= sequence.generated:
            return False
        self.draws_left[slot] = params.min_tokens - sequence.generated
        self.ends.fill(slot, [*self.model.end_ids, *params.stop_token_ids], values=1)
        return True

    def apply(self, edits: LogitEdits, rows: Indices, slots: Indices) -> None:
        tokens, listed = self.ends.of(slots)
        banned = (listed > 0) & (self.draws_left[slots, None] > 0)
        edits.ban(rows[banned.nonzero()[0]], tokens[banned])


class TokenHealing(FirstTokensProcessor):
    """Makes the first token begin with the bytes that were taken off the prompt's end."""

    def __init__(self, slots: int, model: ModelInfo) -> None:
        super().__init__(slots, model)
        self.allowed: dict[int, Ints] = {}  # by slot

    @cached_property
    def _sorted_pieces(self) -> tuple[list[bytes], Ints]:
        """Every token's bytes in order, and their ids. A special token spells nothing."""
        pieces = self.model.pieces
        ids = sorted(set(range(self.model.vocab_size)) - self.model.special_ids, key=pieces.__getitem__)
        return [pieces[id] for id in ids], np.array(ids, np.int32)

    def start(self, slot: int, sequence: Sequence) -> bool:
        if not (prefix := sequence.healed):
            return False
        pieces, ids = self._sorted_pieces
        first = bisect_left(pieces, prefix)
        end = bisect_right(pieces, prefix, key=lambda piece: piece[: len(prefix)])
        self.allowed[slot] = ids[first:end]
        self.draws_left[slot] = 1
        return True

    def apply(self, edits: LogitEdits, rows: Indices, slots: Indices) -> None:
        for row, slot in zip(rows.tolist(), slots.tolist(), strict=True):
            if self.draws_left[slot] > 0:
                edits.allow_only(row, self.allowed[slot])
