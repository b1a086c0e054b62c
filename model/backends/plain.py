"""The plain back end: any network on any device, and the twin that the fast ones are compared with.

It computes one row at a time. That is slow, and it is the only way to keep PyTorch's sums independent of the batch.
"""

from copy import deepcopy

import torch
from torch import Tensor

from model.backends.base import Backend
from model.backends.step import PAGE, Capacity, Ints, Step
from model.networks.bigram import Bigram
from model.networks.config import Config
from model.networks.gpt2 import GPT
from model.networks.ops import PlainOps
from model.networks.sampling import sample


class PagedOps(PlainOps):
    """The operations for one token of one sequence, whose earlier keys and values are in `pages` of the cache."""

    def __init__(self, config: Config, position: int, pages: Tensor, cache: Tensor) -> None:
        super().__init__(config, start=position)
        self.pages, self.cache = pages[: position // PAGE + 1], cache

    def remember(self, k: Tensor, v: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        self.cache[layer, self.pages[-1], self.start % PAGE] = torch.cat([k, v])[:, :, 0]
        seen = self.cache[layer, self.pages].flatten(0, 1)[: self.start + 1]  # [T, 2, heads, head width]
        keys, values = seen.permute(1, 2, 0, 3)[:, None]
        return keys, values


class PlainBackend(Backend):
    def __init__(self, network: GPT | Bigram, capacity: Capacity, device: str) -> None:
        self.description = "plain PyTorch, fp32"
        self.device = torch.device(device)
        self.network = deepcopy(network).to(device)  # a training run may overwrite the mapped file
        config = network.config
        self.cache = torch.empty(config.layers, capacity.pages, PAGE, 2, config.heads, config.head_width, device=device)
        self.logits = torch.empty(capacity.picks, capacity.vocab_size, device=device)

    @torch.no_grad()
    def forward(self, step: Step) -> Tensor:
        tokens, page_table = (torch.tensor(ints, device=self.device).long() for ints in (step.tokens, step.page_table))
        pick_of = {row: pick for pick, row in enumerate(step.picks.tolist())}
        for row, (slot, position) in enumerate(zip(step.slots.tolist(), step.positions.tolist(), strict=True)):
            ops = PagedOps(self.network.config, position, page_table[slot], self.cache)
            logits = self.network(tokens[row].view(1, 1), ops)
            if row in pick_of:
                self.logits[pick_of[row]] = logits[0, 0, : self.logits.shape[1]]
        return self.logits[: len(step.picks)]

    def logprobs(self, picks: Ints) -> Tensor:
        return self.logits[picks.tolist()].log_softmax(1)

    def draw(self, step: Step) -> Tensor:
        draws, generator = step.draws, torch.Generator(self.device)
        tokens = torch.empty(len(draws), dtype=torch.int32, device=self.device)
        for i, key in enumerate(draws.keys.tolist()):
            tokens[i] = sample(self.logits[i : i + 1], *draws.filters(i), generator.manual_seed(key))[0]
        return tokens

    def copy_page(self, source: int, target: int) -> None:
        self.cache[:, target] = self.cache[:, source]
