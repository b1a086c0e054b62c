"""A back end that computes nothing, for measuring what the host does around a step."""

import time
from itertools import count

import torch

from benchmarks.common import excerpt
from model import load_tokenizer
from model.backends.base import Backend
from model.backends.step import Capacity, Ints, Step


class IdleBackend(Backend):
    """It draws the tokens of an English text, in turn. A step may take time, as while the host waits for a card."""

    description = "none"
    device = torch.device("cpu")
    overlapped = True

    def __init__(self, capacity: Capacity, step_seconds: float = 0) -> None:
        self.logits = torch.zeros(capacity.picks, capacity.vocab_size)
        self.text = torch.tensor(load_tokenizer().encode(excerpt(20_000)), dtype=torch.int32)
        self.steps = count()
        self.step_seconds = step_seconds
        self.done_at = 0.0

    def forward(self, step: Step) -> torch.Tensor:
        if (wait := self.done_at - time.perf_counter()) > 0:
            time.sleep(wait)
        self.done_at = time.perf_counter() + self.step_seconds
        return self.logits[: len(step.picks)]

    def logprobs(self, picks: Ints) -> torch.Tensor:
        return self.logits[: len(picks)]

    def draw(self, step: Step) -> torch.Tensor:
        first = next(self.steps) % (len(self.text) - len(self.logits))
        return self.text[first : first + len(step.draws)]

    def copy_page(self, source: int, target: int) -> None:
        """There is no cache."""
