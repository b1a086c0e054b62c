"""The CUDA back end. A step is one copy and one graph, sampler included, and the host waits for neither."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from model.backends.base import Backend
from model.backends.cuda.attention import BLOCK_KEYS
from model.backends.cuda.buffers import Buffers, copy_to_device
from model.backends.cuda.card import identify_card
from model.backends.cuda.inputs import StepInputs
from model.backends.cuda.launch import record
from model.backends.cuda.ops import TritonOps, block_for
from model.backends.cuda.tilings import Table, find_table
from model.backends.staging import Uploader
from model.backends.step import Capacity, Ints, Step, padded_vocab
from model.errors import UserError
from model.networks.config import Config
from model.networks.gpt2 import GPT

MAX_HEAD_WIDTH = 128  # wider heads' keys and values do not fit the shared memory of every card


def check_shape(config: Config, capacity: Capacity) -> None:
    if config.head_width > MAX_HEAD_WIDTH:
        raise UserError(f"The Triton kernels cover heads up to {MAX_HEAD_WIDTH} wide, not {config.head_width}.")
    # Only offsets into the cache are 64-bit.
    widest = max(padded_vocab(config.vocab_size), config.hidden_width, 3 * config.width, config.context)
    if widest * max(config.width, block_for(capacity.rows), capacity.picks) >= 2**31:
        raise UserError("The Triton kernels do not cover weights or activations of 2**31 numbers or more.")


class Graphs(NamedTuple):
    """One bucket's kernels. Each function runs them on the step that was last sent to `inputs`."""

    inputs: StepInputs
    forward: Callable[[], object]  # ends with the sampler, which has nothing to do unless the draws are fused
    draw: Callable[[], object]


class CudaBackend(Backend):
    """Its work goes to the calling thread's current stream. With TRITON_INTERPRET=1 it runs on device "cpu"."""

    overlapped = True
    key_block = BLOCK_KEYS

    def __init__(self, network: GPT, capacity: Capacity, device: str = "cuda", table: Table | None = None) -> None:
        """`table` takes the place of the tilings that are shipped or saved for this card."""
        config = network.config
        check_shape(config, capacity)
        self.card = identify_card(torch.device(device))
        self.device = torch.empty(0, device=device).device  # with its index, since each thread has its own current card
        self.vocab_size = capacity.vocab_size
        table = find_table(self.card) if table is None else table
        tuned = any(product.k == config.width for product in table)
        self.description = f"Triton on {self.card.name}, fp16, {'tuned' if tuned else 'default'} tilings"

        # A step runs in the smallest bucket that holds it: 16, 32, ... rows.
        most_rows = block_for(capacity.rows)
        self.buckets = tuple(2**power for power in range(4, most_rows.bit_length()))
        self.network = copy_to_device(network, self.device)
        self.buffers = Buffers(config, capacity, most_rows, self.device)
        self.uploader = Uploader(self.device)
        self.graphs: list[Graphs] = []
        for rows in self.buckets:
            picks = capacity.picks if rows == most_rows else min(rows, capacity.picks)
            try:
                self.graphs.append(
                    self.record(StepInputs(rows, picks, capacity.slots, config.context, self.device), table)
                )
            except OutOfResources as error:
                raise UserError(f"A tiling does not fit the {self.card.name}: run `gpt2-server tune`.") from error
        self._last_used = self.graphs[0]

    def record(self, inputs: StepInputs, table: Table) -> Graphs:
        """The network's kernels with these tilings."""
        ops = TritonOps(self.network.config, self.buffers, inputs, self.card, table)

        def forward() -> None:
            self.network(inputs.on_device.tokens, ops)
            ops.sample(inputs.on_device.fused_draw_count, self.vocab_size)

        def draw() -> None:
            ops.sample(inputs.on_device.draw_count, self.vocab_size)

        return Graphs(inputs, record(forward, self.device), record(draw, self.device))

    def forward(self, step: Step) -> Tensor:
        self._run(step, fuse_draws=False)
        return self.buffers.logits[: len(step.picks), : self.vocab_size]

    def forward_and_draw(self, step: Step) -> Tensor:
        self._run(step, fuse_draws=True)
        return self.buffers.drawn[: len(step.draws)]

    def _run(self, step: Step, fuse_draws: bool) -> None:
        for graphs in self.graphs:
            if graphs.inputs.rows >= len(step.tokens) and graphs.inputs.picks >= len(step.picks):
                break
        graphs.inputs.send(step, fuse_draws)
        graphs.forward()
        self._last_used = graphs

    def logprobs(self, picks: Ints) -> Tensor:
        self.uploader.next_round()
        logits = self.buffers.logits.index_select(0, self.uploader.upload(picks))
        logits[:, self.vocab_size :] = -torch.inf
        return logits.log_softmax(1)[:, : self.vocab_size]

    def residuals(self, step: Step) -> Tensor:
        return self.buffers.residual[: len(step.tokens)]

    def draw(self, step: Step) -> Tensor:
        self._last_used.draw()  # the step's draws went to the card with its rows
        return self.buffers.drawn[: len(step.draws)]

    def copy_page(self, source: int, target: int) -> None:
        self.buffers.cache[:, target] = self.buffers.cache[:, source]
