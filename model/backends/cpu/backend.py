"""The CPU back end: owns the memory, and hands each step to the threads."""

import mmap

import numpy as np
import torch
from torch import Tensor

from model.backends.base import Backend
from model.backends.cpu.attention import page_size
from model.backends.cpu.quantise import round_up
from model.backends.cpu.recorder import Recorder
from model.backends.cpu.state import PHASE, Batch, Kind, Memory, Rows, allocate
from model.backends.cpu.threads import Team
from model.backends.cpu.tiles import BLOCK, INSTRUCTIONS, PANEL, TILE_ROWS
from model.backends.step import Capacity, Ints, Step
from model.machine import Weights
from model.networks.gpt2 import GPT

BITS: dict[Weights, int] = {"int16": 16, "int12": 12, "int8": 8}
# Bytes between two threads' scratch space. A core prefetches past the end of its own, which without a gap keeps taking
# the other's cache lines away: that made a step of 16 rows half as slow again.
THREAD_GAP = 1 << 16
FEW = 4  # rows of logits that one thread is through with before another has woken


class CpuBackend(Backend):
    device = torch.device("cpu")
    spare_rows = 4

    def __init__(self, network: GPT, capacity: Capacity, threads: int, weights: Weights = "int12") -> None:
        config = network.config
        self.description = f"Numba, {INSTRUCTIONS}, {weights} weights, {threads} thread{'s' * (threads > 1)}"
        recorder = Recorder(config, capacity.vocab_size, BITS[weights])
        network(torch.empty(0), recorder)
        self.wte, self.wpe, self.phases = recorder.wte, recorder.wpe, recorder.phases()
        self.draw_phase, self.log_softmax_phase = np.zeros((2, 1), PHASE)
        self.draw_phase["kind"], self.log_softmax_phase["kind"] = Kind.DRAW, Kind.LOG_SOFTMAX
        self.team = Team(threads)

        rows, head_width, vocabulary = capacity.rows, recorder.head_width, round_up(capacity.vocab_size, PANEL)
        widest = round_up(int(self.phases["inputs"].max()), BLOCK)
        scratch = max(rows * PANEL, 2 * vocabulary, BLOCK, TILE_ROWS * (config.context + head_width + 48))
        cache_shape = capacity.pages, page_size(config.layers, config.heads, head_width)
        cache, self.cache_mapping = allocate(cache_shape, np.uint16, huge_pages=True)
        (logits, logprobs), self.logits_mapping = allocate((2, capacity.picks, vocabulary), np.float32, huge_pages=True)
        self.memory = Memory(
            config.width,
            config.heads,
            head_width,
            *recorder.quantised(threads),
            cache=cache,
            # A further 16 floats a row keep the rows of a column out of each other's cache sets.
            residual=allocate((rows, round_up(config.width, PANEL) + 16), np.float32)[0],
            activations=allocate((rows, widest + 16), np.float32)[0],
            packed=allocate((rows * widest,), np.int16)[0],
            packed_scales=np.zeros(rows * widest // BLOCK, np.float32),
            packed_offsets=np.zeros(rows, np.float32),
            logits=logits,
            logprobs=logprobs,
            drawn=np.zeros(capacity.picks, np.int32),
            scratch=allocate((threads, round_up(scratch, 16) + THREAD_GAP // 4), np.float32)[0],
            widened=allocate((threads, 2 * BLOCK * PANEL + THREAD_GAP), np.uint8)[0],
        )
        self.logits = torch.from_numpy(logits)[:, : capacity.vocab_size]
        self.drawn = torch.from_numpy(self.memory.drawn)

    def forward(self, step: Step) -> Tensor:
        count = len(step.tokens)
        np.add(self.wte[step.tokens], self.wpe[step.positions], out=self.memory.residual[:count, : self.memory.width])
        firsts, counts = step.tiles(TILE_ROWS)
        wanted = np.zeros(len(firsts), np.bool_)
        wanted[firsts.searchsorted(step.picks, "right") - 1] = True
        every_row = Rows(np.arange(count, dtype=np.int32), firsts, counts)
        picked = Rows(step.picks, firsts[wanted], counts[wanted])
        self.batch = Batch((every_row, picked), step.positions, step.slots, step.page_table, **vars(step.draws))
        self.team.run(self.phases, self.memory, self.batch)
        return self.logits[: len(step.picks)]

    def logprobs(self, picks: Ints) -> Tensor:
        rows = self.batch.rows[0]._replace(indices=picks)
        self.team.run(self.log_softmax_phase, self.memory, self.batch._replace(rows=(rows, rows)), len(picks) <= FEW)
        return torch.from_numpy(self.memory.logprobs[: len(picks), : self.logits.shape[1]])

    def draw(self, step: Step) -> Tensor:
        self.team.run(self.draw_phase, self.memory, self.batch, len(step.draws) <= FEW)
        return self.drawn[: len(step.draws)]

    def copy_page(self, source: int, target: int) -> None:
        self.memory.cache[target] = self.memory.cache[source]

    def rest(self, free_pages: list[int]) -> None:
        self.logits_mapping.madvise(mmap.MADV_DONTNEED)
        free = np.zeros(len(self.memory.cache) + 2, np.bool_)
        free[1:][free_pages] = True
        edges = np.flatnonzero(free[1:] != free[:-1]) * self.memory.cache.strides[0]  # where each run starts and ends
        for first, end in edges.reshape(-1, 2).tolist():
            first, end = round_up(first, mmap.PAGESIZE), end - end % mmap.PAGESIZE
            if first < end:
                self.cache_mapping.madvise(mmap.MADV_DONTNEED, first, end - first)
