"""The processors that rule tokens out."""

import numpy as np

from model import limits
from model.backends.step import Ints
from model.engine.logits_processors.base import LogitsProcessor
from model.engine.logits_processors.edits import LogitEdits
from model.engine.logits_processors.token_table import TokenTable
from model.engine.model_info import ModelInfo
from model.engine.sequence import Sequence
from model.engine.slots import Indices

HASH_BASE = np.uint64(0x9E3779B97F4A7C15)


class NoRepeatNgram(LogitsProcessor):
    """Bans the tokens that would complete an n-gram for the second time.

    For each position it keeps a rolling 64-bit hash of the n - 1 tokens before. A token is banned if it stands at a
    position whose hash is that of the text's end.
    """

    def __init__(self, slots: int, model: ModelInfo) -> None:
        self.context = model.context
        self.tokens = np.zeros((slots, model.context), np.uint64)
        self.hashes = np.zeros((slots, model.context + 1), np.uint64)
        self.lengths = np.zeros(slots, np.intp)
        self.spans = np.zeros(slots, np.intp)  # n - 1
        self.leaving_weights = np.zeros(slots, np.uint64)  # of the token that drops out of the hash

    def start(self, slot: int, sequence: Sequence) -> bool:
        size = sequence.request.params.no_repeat_ngram_size
        if not 0 < size < self.context:
            return False
        tokens = sequence.window.tokens.astype(np.uint64)
        weights = np.full(size, HASH_BASE).cumprod()  # the newest token's first
        self.tokens[slot, : len(tokens)] = tokens
        self.lengths[slot] = len(tokens)
        self.spans[slot] = size - 1
        self.leaving_weights[slot] = weights[-1]
        weights[-1] = 0
        self.hashes[slot, 1 : len(tokens) + 1] = np.convolve(tokens, weights)[: len(tokens)]
        return True

    def append(self, slots: Indices, tokens: Ints) -> None:
        ends = self.lengths[slots]
        self.tokens[slots, ends] = tokens
        leaving = ends - self.spans[slots]
        leaving_part = self.tokens[slots, leaving] * (leaving >= 0) * self.leaving_weights[slots]
        self.hashes[slots, ends + 1] = (self.hashes[slots, ends] + self.tokens[slots, ends]) * HASH_BASE - leaving_part
        self.lengths[slots] += 1

    def retract(self, slots: Indices, tokens: Ints) -> None:
        self.lengths[slots] -= 1

    def apply(self, edits: LogitEdits, rows: Indices, slots: Indices) -> None:
        ends = self.lengths[slots]
        longest = ends.max()
        matches = self.hashes[slots, :longest] == self.hashes[slots, ends, None]
        which, positions = np.divmod(np.flatnonzero(matches), longest)
        is_ngram = (self.spans[slots[which]] <= positions) & (positions < ends[which])
        banned = self.tokens[slots[which], positions][is_ngram]
        edits.ban(rows[which[is_ngram]], banned.astype(np.int32))


class BadWords(LogitsProcessor):
    """Bans the last token of each run of tokens whose others have just come."""

    def __init__(self, slots: int, model: ModelInfo) -> None:
        self.texts: dict[int, list[int]] = {}  # by slot
        self.last_tokens: dict[int, dict[int, dict[tuple[int, ...], list[int]]]] = {}  # by slot, length and start

    def start(self, slot: int, sequence: Sequence) -> bool:
        self.last_tokens.pop(slot, None)
        if not sequence.request.bad_token_runs:
            return False
        by_length = self.last_tokens[slot] = {}
        for *start, last in sequence.request.bad_token_runs:
            by_length.setdefault(len(start), {}).setdefault(tuple(start), []).append(last)
        self.texts[slot] = sequence.window.tokens.tolist()
        return True

    def append(self, slots: Indices, tokens: Ints) -> None:
        for slot, token in zip(slots.tolist(), tokens.tolist(), strict=True):
            self.texts[slot].append(token)

    def retract(self, slots: Indices, tokens: Ints) -> None:
        for slot in slots.tolist():
            self.texts[slot].pop()

    def apply(self, edits: LogitEdits, rows: Indices, slots: Indices) -> None:
        banned: list[int] = []
        ends = []
        for slot in slots.tolist():
            text = self.texts[slot]
            for length, last_tokens in self.last_tokens[slot].items():
                banned += last_tokens.get(tuple(text[-length:]) if length else (), ())
            ends.append(len(banned))
        edits.ban(rows.repeat(np.diff(ends, prepend=0)), np.array(banned, np.int32))


class MinTokens(LogitsProcessor):
    """Bans every token that would end the text."""

    def __init__(self, slots: int, model: ModelInfo) -> None:
        self.end_ids = model.end_ids
        self.ends = TokenTable(slots, len(model.end_ids) + limits.STOPS)
        self.draws_left = np.zeros(slots, np.int64)

    def start(self, slot: int, sequence: Sequence) -> bool:
        params = sequence.request.params
        if params.min_tokens <= sequence.generated:
            return False
        self.draws_left[slot] = params.min_tokens - sequence.generated
        self.ends.fill(slot, [*self.end_ids, *params.stop_token_ids], values=1)
        return True

    def append(self, slots: Indices, tokens: Ints) -> None:
        self.draws_left[slots] -= 1

    def retract(self, slots: Indices, tokens: Ints) -> None:
        self.draws_left[slots] += 1

    def finished(self, slots: Indices) -> Indices:
        return slots[self.draws_left[slots] <= 0]

    def apply(self, edits: LogitEdits, rows: Indices, slots: Indices) -> None:
        tokens, listed = self.ends.of(slots)
        banned = (listed > 0) & (self.draws_left[slots, None] > 0)
        edits.ban(rows[banned.nonzero()[0]], tokens[banned])
