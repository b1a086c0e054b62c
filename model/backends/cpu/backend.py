"""The CPU back end: owns the memory, and hands each step to the threads."""

import mmap
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from model.backends.base import Backend
from model.backends.cpu import attention, linear, sampler
from model.backends.cpu.cache import QUERY_ROWS
from model.backends.cpu.formats import BITS, cache_layout
from model.backends.cpu.instructions import INSTRUCTIONS
from model.backends.cpu.recorder import Recorder
from model.backends.cpu.state import NO_SCORES, PHASE, Batch, Buffers, DrawSettings, Kind, Rows, ScoreSettings, allocate
from model.backends.cpu.threads import ThreadPool
from model.backends.cpu.tiles import BLOCK, PANEL, UNPACKED_BYTES
from model.backends.scores import ScoreQuery, Upload
from model.backends.step import Capacity, Column, Ints, Step, round_up
from model.machine import Weights
from model.networks.gpt2 import GPT

# Bytes between two threads' scratch space. A core prefetches past the end of its own, which without a gap keeps taking
# the other's cache lines away: that made a step of 16 rows half as slow again.
THREAD_GAP = 1 << 16
FEW = 4  # rows of logits that one thread is through with before another has woken


def lone_phase(kind: Kind) -> NDArray[Any]:
    phases = np.zeros(1, PHASE)
    phases["kind"] = kind
    return phases


class CpuBackend(Backend):
    device = torch.device("cpu")

    def __init__(self, network: GPT, capacity: Capacity, threads: int, weights: Weights = "int12") -> None:
        config = network.config
        self.description = f"Numba, {INSTRUCTIONS.name}, {weights} weights, {threads} thread{'s' * (threads > 1)}"
        # The wider the registers, the more rows can be multiplied in the time that it takes to read the weights.
        self.fixed_cost_rows = max(INSTRUCTIONS.lanes, 8)
        layout = cache_layout(config, weights)
        recorder = Recorder(config, capacity.vocab_size, layout.head_width, BITS[weights].weights)
        network(torch.empty(0), recorder)
        self.forward_phases = recorder.phases()
        self.every_row_phases = self.forward_phases.copy()
        self.every_row_phases["picked"][:-2] = False  # the last two make the logits
        self.score_phase = lone_phase(Kind.SCORE)
        self.draw_phase = lone_phase(Kind.DRAW)
        self.log_softmax_phase = lone_phase(Kind.LOG_SOFTMAX)
        self.forward_and_draw_phases = np.concatenate([self.forward_phases, self.draw_phase])

        rows = capacity.rows
        vocabulary = round_up(capacity.vocab_size, PANEL)
        widest = round_up(max(3 * config.heads * layout.head_width, config.hidden_width), BLOCK)
        scratch = max(
            linear.scratch_floats(rows),
            attention.scratch_floats(layout.head_width, config.context),
            sampler.scratch_floats(vocabulary),
        )
        cache, self.cache_mapping = allocate((capacity.pages, layout.page_bytes), np.uint8, huge_pages=True)
        (logits, logprobs), self.logits_mapping = allocate((2, capacity.picks, vocabulary), np.float32, huge_pages=True)
        self.buffers = Buffers(
            config.width,
            layout,
            recorder.wte,
            recorder.wpe,
            *recorder.quantised(threads),
            cache=cache,
            # A further 16 floats a row keep the rows of a column out of each other's cache sets.
            residual=allocate((rows, round_up(config.width, PANEL) + 16), np.float32)[0],
            activations=allocate((rows, widest + 16), np.float32)[0],
            packed=allocate((2 * rows * widest,), np.uint8)[0],
            packed_scales=np.zeros(rows * widest // BLOCK, np.float32),
            packed_excess=np.zeros(rows * widest // BLOCK, np.int32),
            packed_offsets=np.zeros(rows, np.float32),
            logits=logits,
            logprobs=logprobs,
            drawn=np.zeros(capacity.picks, np.int32),
            scratch=allocate((threads, round_up(scratch, 16) + THREAD_GAP // 4), np.float32)[0],
            unpacked=allocate((threads, UNPACKED_BYTES + THREAD_GAP), np.uint8)[0],
        )
        self.logits = torch.from_numpy(logits)[:, : capacity.vocab_size]
        self.drawn = torch.from_numpy(self.buffers.drawn)
        self.row_numbers = np.arange(rows, dtype=np.int32)
        self.pool = ThreadPool(threads)

    def _begin(self, step: Step) -> None:
        """Cuts the step's rows into tiles for attention."""
        firsts, counts = step.tiles(QUERY_ROWS)
        every_row = Rows(self.row_numbers[: len(step.tokens)], firsts, counts)
        if len(step.picks) < len(step.tokens):
            wanted = np.zeros(len(firsts), np.bool_)
            wanted[firsts.searchsorted(step.picks, "right") - 1] = True
            firsts = firsts[wanted]
            counts = counts[wanted]
        picked = Rows(step.picks, firsts, counts)
        draws = DrawSettings(**vars(step.draws))
        self.batch = Batch((every_row, picked), step.tokens, step.positions, step.slots, step.page_table, draws)

    def forward(self, step: Step) -> Tensor:
        self._begin(step)
        self.pool.run(self.every_row_phases if step.wants_residuals else self.forward_phases, self.buffers, self.batch)
        return self.logits[: len(step.picks)]

    def logprobs(self, picks: Ints) -> Tensor:
        self._run_on_picks(self.log_softmax_phase, picks, NO_SCORES)
        return torch.from_numpy(self.buffers.logprobs[: len(picks), : self.logits.shape[1]])

    def score(self, query: ScoreQuery, upload: Upload) -> Tensor:
        boundaries = NO_SCORES.boundaries if query.boundaries is None else query.boundaries
        scores = np.empty((len(query.picks), len(Column)), np.float32)
        settings = ScoreSettings(query.targets, boundaries, query.wants_details, scores)
        self._run_on_picks(self.score_phase, query.picks, settings)
        return torch.from_numpy(scores)

    def _run_on_picks(self, phases: np.ndarray, picks: Ints, scoring: ScoreSettings) -> None:
        rows = self.batch.rows[0]._replace(indices=picks)
        batch = self.batch._replace(rows=(rows, rows), scoring=scoring)
        self.pool.run(phases, self.buffers, batch, alone=len(picks) <= FEW)

    def residuals(self, step: Step) -> Tensor:
        return torch.from_numpy(self.buffers.residual[: len(step.tokens), : self.buffers.width])

    def draw(self, step: Step) -> Tensor:
        self.pool.run(self.draw_phase, self.buffers, self.batch, alone=len(step.draws) <= FEW)
        return self.drawn[: len(step.draws)]

    def forward_and_draw(self, step: Step) -> Ints:
        """An array, because a step leaves PyTorch's code out of the CPU's caches: any call to it then takes 50 us."""
        self._begin(step)
        self.pool.run(self.forward_and_draw_phases, self.buffers, self.batch)
        return self.buffers.drawn[: len(step.draws)].copy()

    def copy_page(self, source: int, target: int) -> None:
        self.buffers.cache[target] = self.buffers.cache[source]

    def rest(self, free_pages: list[int]) -> None:
        self.logits_mapping.madvise(mmap.MADV_DONTNEED)
        free = np.zeros(len(self.buffers.cache) + 2, np.bool_)
        free[1:][free_pages] = True
        edges = np.flatnonzero(free[1:] != free[:-1]) * self.buffers.layout.page_bytes  # where runs start and end
        for first, end in edges.reshape(-1, 2).tolist():
            first = round_up(first, mmap.PAGESIZE)
            end -= end % mmap.PAGESIZE
            if first < end:
                self.cache_mapping.madvise(mmap.MADV_DONTNEED, first, end - first)
