"""The CUDA back end with NumPy in place of its graphs, for tests that take more steps than the interpreter can."""

import zlib
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from model.backends.cuda.backend import CudaBackend, Graphs
from model.backends.cuda.card import INTERPRETER
from model.backends.step import LAST_DRAWN, PAGE


class ToyBackend(CudaBackend):
    """Its cache holds the tokens themselves, and a row's logits are a hash of all that the row attends to."""

    def __init__(self, network, capacity, stream):
        self.stream = stream
        with patch("model.backends.cuda.backend.identify_card", return_value=INTERPRETER):
            super().__init__(network, capacity, "cpu", table={})
        self.cache = self.buffers.cache.zero_().numpy()[0, :, :, 0]  # [pages, PAGE]
        self.logits = self.buffers.logits.numpy()[:, : self.vocab_size]
        self.drawn = self.buffers.drawn.numpy()
        self.last_drawn = self.buffers.last_drawn.numpy()

    def record(self, inputs, table):
        step = SimpleNamespace(**{name: tensor.numpy() for name, tensor in vars(inputs.on_device).items()})

        def forward():
            self._compute_logits(step)
            self._sample(step, step.fused_draw_count[0])

        def draw():
            self._sample(step, step.draw_count[0])

        return Graphs(inputs, partial(self.stream.launch, "graph", forward), partial(self.stream.launch, "graph", draw))

    def _compute_logits(self, step):
        rows = step.row_count[0]
        tokens = np.where(step.tokens == LAST_DRAWN, self.last_drawn[step.slots], step.tokens)
        self.cache[np.divmod(step.entries[:rows], PAGE)] = tokens[:rows]
        pages_of_row = step.tile_pages.repeat(step.tile_heights, axis=0)
        for pick, row in enumerate(step.picks[: step.pick_count[0]]):
            history = self.cache[pages_of_row[row]].ravel()[: step.positions[row] + 1]
            self.logits[pick] = np.random.default_rng(zlib.crc32(history.tobytes())).normal(size=self.vocab_size)

    def _sample(self, step, count):
        for draw in range(count):
            noise = np.random.default_rng(int(step.keys[draw]) % 2**64).gumbel(size=self.vocab_size)
            token = (self.logits[draw] + step.temperatures[draw] * noise).argmax()
            self.drawn[draw] = token
            self.last_drawn[step.slots[step.picks[draw]]] = token
