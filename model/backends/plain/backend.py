"""The plain back end's memory, and its side of the contract with the engine."""

import numpy as np
import torch
from torch import Tensor

from model.backends.base import Backend
from model.backends.plain.ops import TiledOps
from model.backends.plain.sampler import draw_tokens
from model.backends.plain.tiles import CPU_TILES, FEWEST_KEYS, GPU_TILES, pad
from model.backends.staging import Uploader
from model.backends.step import LAST_DRAWN, PAGE, Capacity, Ints, Step, padded_vocab, round_up
from model.backends.weights import convert_network
from model.networks.bigram import Bigram
from model.networks.gpt2 import GPT


class PlainBackend(Backend):
    key_block = FEWEST_KEYS

    def __init__(self, network: GPT | Bigram, capacity: Capacity, device: str) -> None:
        config = network.config
        self.description = "plain PyTorch, fp32"
        self.device = torch.empty(0, device=device).device  # with its index, since each thread has its own current card
        self.overlapped = self.device.type != "cpu"
        self.sizes = GPU_TILES if self.overlapped else CPU_TILES
        self.spare_rows = 0 if self.overlapped else self.sizes.draws
        self.buckets = (self.sizes.rows + 1,)  # more than one tile
        if self.overlapped:  # and a full step, so that a GPU allocates for it before serving
            self.buckets += (capacity.rows,)
        self.vocab_size = capacity.vocab_size
        self.uploader = Uploader(self.device)

        def allocate(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=torch.float32, device=self.device)

        # A copy even on the CPU, because a training run may overwrite the caller's weights or the mapped file.
        self.network = convert_network(network, lambda weight: allocate(*weight.shape).copy_(weight.detach()))
        self.cache = allocate(config.layers, capacity.pages * PAGE, 2 * config.width)  # a token's keys, then its values
        self.overflowed = torch.zeros(capacity.pages, PAGE, dtype=torch.bool, device=self.device)  # for each entry
        self.logits = allocate(round_up(capacity.picks, self.sizes.rows), padded_vocab(config.vocab_size))
        self.last_drawn = torch.zeros(capacity.slots, dtype=torch.int64, device=self.device)

    def forward(self, step: Step) -> Tensor:
        self.uploader.next_round()
        upload = self.uploader.upload
        picks = len(step.picks)
        tokens = upload(pad(step.tokens, self.sizes.rows))
        if self.overlapped:
            last_drawn = self.last_drawn.index_select(0, upload(pad(step.slots, self.sizes.rows)))
            tokens = torch.where(tokens == LAST_DRAWN, last_drawn, tokens)

        if isinstance(self.network, Bigram):
            picked = tokens.index_select(0, upload(step.picks))
            self.logits[:picks, : self.network.config.vocab_size] = self.network(picked)
        else:
            ops = TiledOps(self.network.config, step, self.sizes, self.cache, self.logits, upload)
            self.network(tokens, ops)
            self._residuals = ops.residuals
            self.overflowed.view(-1).index_copy_(0, ops.entries, ~ops.checksums.isfinite())
            self.logits[:picks] += self._nan_after_overflow(step, step.picks)[:, None]
        self.logits[:picks, self.vocab_size :] = -torch.inf
        return self.logits[:picks, : self.vocab_size]

    def _nan_after_overflow(self, step: Step, rows: Ints) -> Tensor:
        """For each row, NaN if it has attended to an entry whose real keys or values were not finite, or else 0."""
        upload = self.uploader.upload
        pages = step.page_table[step.slots[rows]]  # [rows, pages in a context]
        overflowed = self.overflowed.index_select(0, upload(pages.ravel())).view(len(pages), pages.shape[1] * PAGE)
        seen = torch.arange(overflowed.shape[1], device=self.device) <= upload(step.positions[rows])[:, None]
        return torch.where((overflowed & seen).any(1), torch.nan, 0.0)

    def logprobs(self, picks: Ints) -> Tensor:
        return self.logits.index_select(0, self.uploader.upload(picks)).log_softmax(1)[:, : self.vocab_size]

    def residuals(self, step: Step) -> Tensor:
        rows = np.arange(len(step.tokens), dtype=np.int32)
        return self._residuals[: len(rows)] + self._nan_after_overflow(step, rows)[:, None]

    def draw(self, step: Step) -> Tensor:
        count = len(step.draws)
        drawn = draw_tokens(self.logits[:count], step.draws, self.sizes.draws, self.uploader.upload)
        if self.overlapped:
            slots = self.uploader.upload(step.slots[step.picks[:count]].astype(np.int64))
            self.last_drawn.index_copy_(0, slots, drawn.clamp(min=0).long())
        return drawn

    def copy_page(self, source: int, target: int) -> None:
        pages = torch.unflatten(self.cache, 1, (len(self.overflowed), PAGE))
        pages[:, target] = pages[:, source]
        self.overflowed[target] = self.overflowed[source]
