"""The CUDA back end. A step is one copy and one graph; a draw is one copy and one kernel. Neither waits for them."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from model.backends.base import Backend
from model.backends.cuda import sampler
from model.backends.cuda.card import select_card
from model.backends.cuda.launch import record
from model.backends.cuda.memory import Memory, copy_to_device, padded_vocab
from model.backends.cuda.ops import TritonOps, block_for
from model.backends.cuda.plan import DrawPlan, Plan
from model.backends.cuda.tilings import Table, find_table
from model.backends.cuda.typical import keep_typical
from model.backends.step import Capacity, Ints, Step
from model.errors import UserError
from model.networks.config import Config
from model.networks.gpt2 import GPT

MAX_HEAD_WIDTH = 128  # wider heads' keys and values do not fit the shared memory of every card


def check_shape(config: Config, capacity: Capacity) -> None:
    if config.head_width > MAX_HEAD_WIDTH:
        raise UserError(f"The Triton kernels cover heads up to {MAX_HEAD_WIDTH} wide, not {config.head_width}.")
    # Only offsets into the cache are 64-bit.
    widest = max(padded_vocab(config), config.hidden_width, 3 * config.width, config.context)
    if widest * max(config.width, block_for(capacity.rows), capacity.picks) >= 2**31:
        raise UserError("The Triton kernels do not cover weights or activations of 2**31 numbers or more.")


class CudaBackend(Backend):
    """Use it from the thread that built it, on one stream. With TRITON_INTERPRET=1 it runs on device "cpu"."""

    overlapped = True

    def __init__(self, network: GPT, capacity: Capacity, device: str = "cuda", table: Table | None = None) -> None:
        """`table` takes the place of the tilings that are shipped or saved for this card."""
        config = network.config
        check_shape(config, capacity)
        self.device, self.vocab_size = torch.device(device), capacity.vocab_size
        self.card = select_card(self.device)
        table = find_table(self.card) if table is None else table
        tuned = any(product.k == config.width for product in table)
        self.description = f"Triton on {self.card.name}, fp16, {'tuned' if tuned else 'default'} tilings"

        # A step runs in the smallest bucket that holds it: 16, 32, ... rows.
        most_rows = block_for(capacity.rows)
        self.plans = []
        for rows in (2**power for power in range(4, most_rows.bit_length())):
            picks = capacity.picks if rows == most_rows else min(rows, capacity.picks)
            self.plans.append(Plan(rows, picks, capacity.slots, config.context, self.device))
        self.draw_plan = DrawPlan(capacity.picks, self.device)
        self.network = copy_to_device(network, self.device)
        self.memory = Memory(config, capacity, most_rows, self.device)
        self._sampler_settings = {"STRIDE": padded_vocab(config), **sampler.settings(capacity.vocab_size)}
        try:
            self._replays = {plan: self.record(plan, table) for plan in self.plans}
            self._sample(1, typical=True)  # compiled now, so that the first request does not wait for it
        except OutOfResources as error:
            raise UserError(f"A tiling does not fit the {self.card.name}: run `gpt2-server tune`.") from error

    def record(self, plan: Plan, table: Table) -> Callable[[], object]:
        """The network's kernels with these tilings, as a function that runs them on the step last sent to `plan`."""
        ops = TritonOps(self.network.config, self.memory, plan, self.card, table)
        return record(partial(self.network, plan.on_device.tokens, ops), self.device)

    def forward(self, step: Step) -> Tensor:
        rows, picks = len(step.tokens), len(step.picks)
        plan = next(plan for plan in self.plans if plan.rows >= rows and plan.picks >= picks)
        plan.send(step)
        self._replays[plan]()
        return self.memory.logits[:picks, : self.vocab_size]

    def logprobs(self, picks: Ints) -> Tensor:
        # Padded rows are all aligned alike. PyTorch's order of sums follows a row's alignment.
        logits = self.memory.logits[torch.from_numpy(picks).to(self.device, non_blocking=True)]
        logits[:, self.vocab_size :] = -torch.inf
        return logits.log_softmax(1)[:, : self.vocab_size]

    def draw(self, step: Step) -> Tensor:
        self.draw_plan.send(step)
        return self._sample(len(step.draws), typical=bool((step.draws.typical_ps < 1).any()))

    def _sample(self, count: int, typical: bool) -> Tensor:
        memory, draws, settings = self.memory, self.draw_plan.on_device, self._sampler_settings
        filters = draws.temperatures, draws.top_ks, draws.top_ps, draws.min_ps
        if typical:
            keep_typical[(count,)](memory.logits, *filters, draws.typical_ps, **settings)
        results = memory.drawn, memory.last_drawn
        sampler.sample[(count,)](*results, memory.logits, draws.slots, draws.keys, *filters, **settings)
        return memory.drawn[:count]

    def copy_page(self, source: int, target: int) -> None:
        self.memory.cache[:, target] = self.memory.cache[:, source]
