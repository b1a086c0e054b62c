"""A back end whose cache holds the tokens themselves, so that any slip in the paging changes what it draws."""

import zlib

import numpy as np
import torch

from model.backends.base import Backend
from model.backends.step import LAST_DRAWN, NOT_FINITE, PAGE

VOCAB = 12
EOS = 0
OVERFLOW = [9, 9, 8, 8, 9, 9, 8]  # from these tokens on, the logits are NaN


def logits_after(history):
    """Mostly a function of the last token, so that guesses often come true, and sometimes one of the whole history."""
    digest = zlib.crc32(np.array(history, np.int32).tobytes())
    if bytes(OVERFLOW) in bytes(map(int, history)):
        return torch.full((VOCAB,), torch.nan)
    logits = torch.linspace(-0.731, 0.317, VOCAB).roll(digest % 5)
    logits[digest // 3 % VOCAB if digest % 3 == 0 else history[-1] % 4 + 1] = 1 + digest % 100 / 100
    return logits


class FakeBackend(Backend):
    description = "fake"
    device = torch.device("cpu")

    def __init__(self, capacity, overlapped):
        self.capacity = capacity
        self.overlapped = overlapped
        self.spare_rows = 0 if overlapped else 6
        self.cache = np.full((capacity.pages, PAGE), -7)
        self.last_drawn = {}
        self.rows_computed = self.steps = 0

    def forward(self, step):
        assert len(step.tokens) <= self.capacity.rows
        assert len(step.draws) <= len(step.picks) <= self.capacity.picks
        self.rows_computed += len(step.tokens)
        self.steps += 1
        for token, position, slot in zip(step.tokens, step.positions, step.slots, strict=True):
            assert self.overlapped or token != LAST_DRAWN
            token = self.last_drawn[slot] if token == LAST_DRAWN else token
            self.cache[step.page_table[slot, position // PAGE], position % PAGE] = token
        self.logits = torch.zeros(len(step.picks), VOCAB)
        for pick, row in enumerate(step.picks):
            history = self.cache[step.page_table[step.slots[row]]].ravel()[: step.positions[row] + 1]
            self.logits[pick] = logits_after(history)
        return self.logits

    def logprobs(self, picks):
        return self.logits[picks.tolist()].log_softmax(1)

    def draw(self, step):
        tokens = self.logits[: len(step.draws)].argmax(1).int()
        self.last_drawn.update(zip(step.slots[step.picks], tokens.tolist(), strict=False))
        return tokens.masked_fill(self.logits[: len(step.draws)].isnan().any(1), NOT_FINITE)

    def copy_page(self, source, target):
        self.cache[target] = self.cache[source]
