"""Runs a table of phases on all threads: one call each, free of the GIL, for a whole step."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from model.backends.cpu.attention import attend
from model.backends.cpu.linear import finish_panel, multiply_panel, pack_row
from model.backends.cpu.sampler import draw, log_softmax
from model.backends.cpu.simd import SOURCE_DIGEST, at, atomic_add, atomic_read, entry_point, inlined, kernel, yield_core
from model.backends.cpu.state import Batch, Kind, Memory, Phase
from model.backends.cpu.tiles import PANEL

SPINS = 20_000  # after waiting so long for another thread, offer it this core: it may have none
COUNTER_STRIDE = 16  # int64s from one counter to the next, which keeps each in a cache line of its own


@kernel
def count_tasks(memory: Memory, batch: Batch, phase: Phase) -> int:
    rows = batch.rows[phase.picked]
    if phase.kind == Kind.DRAW:
        return len(batch.keys)
    if phase.kind == Kind.ATTEND:
        return len(rows.tile_firsts) * memory.heads
    if phase.kind in (Kind.NORM, Kind.PACK, Kind.LOG_SOFTMAX) or len(rows.indices) == 0:
        return len(rows.indices)
    return int(phase.outputs // PANEL)


@inlined
def run_task(memory: Memory, batch: Batch, phase: Phase, task: int, thread: int) -> None:
    rows, scratch = batch.rows[phase.picked], at(memory.scratch, thread * memory.scratch.shape[1])
    if phase.kind == Kind.DRAW:
        memory.drawn[task] = draw(memory, batch, task, scratch)
    elif phase.kind == Kind.LOG_SOFTMAX:
        size = memory.logits.shape[1]
        log_softmax(at(memory.logits, rows.indices[task] * size), size, at(memory.logprobs, task * size))
    elif phase.kind == Kind.ATTEND:
        attend(memory, batch, phase, rows, task, scratch)
    elif phase.kind in (Kind.NORM, Kind.PACK):
        pack_row(memory, phase, rows.indices, task, scratch)
    else:
        wide = at(memory.widened, thread * memory.widened.shape[1])
        multiply_panel(memory, phase, len(rows.indices), task, scratch, wide)
        finish_panel(memory, batch, phase, rows.indices, task, scratch)


def _compile(digest: str) -> Callable[..., None]:
    @entry_point
    def work(thread: int, counters: NDArray[np.int64], phases: NDArray[Any], memory: Memory, batch: Batch) -> None:
        """In each phase a thread takes its own share of the tasks, then what is left of the others' shares."""
        len(digest)
        threads = counters.shape[1] - 1
        for number in range(len(phases)):
            phase, done = phases[number], 0
            tasks = count_tasks(memory, batch, phase)
            for turn in range(threads):
                share = (thread + turn) % threads
                first, end = tasks * share // threads, tasks * (share + 1) // threads
                while True:
                    task = first + atomic_add(counters[number, share], 1)
                    if task >= end:
                        break
                    run_task(memory, batch, phase, task, thread)
                    done += 1
            finished, spins = counters[number, threads], 0
            atomic_add(finished, done)
            while atomic_read(finished) < tasks:
                spins += 1
                if spins > SPINS:
                    yield_core()

    return work


_work = _compile(SOURCE_DIGEST)


class Team:
    """The calling thread and its helpers. The helpers sleep between calls."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.helpers = ThreadPoolExecutor(max(threads - 1, 1), "kernel")

    def run(self, phases: NDArray[Any], memory: Memory, batch: Batch, alone: bool = False) -> None:
        counters = np.zeros((len(phases), self.threads + 1, COUNTER_STRIDE), np.int64)
        # Nobody waits for a helper to return: one that comes late finds every task taken, and touches nothing.
        for thread in range(1, 1 if alone else self.threads):
            self.helpers.submit(_work, thread, counters, phases, memory, batch)
        _work(0, counters, phases, memory, batch)
