"""Runs a table of phases on all threads: one call each, free of the GIL, for a whole step."""

import threading
import weakref
from queue import SimpleQueue
from typing import Any

import numpy as np
from numpy.typing import NDArray

from model.backends.cpu.attention import attend
from model.backends.cpu.cache import store_head
from model.backends.cpu.jit import entry_point, inlined
from model.backends.cpu.linear import count_groups, finish_panel, multiply_panel, pack_row, part_for
from model.backends.cpu.sampler import draw, log_softmax
from model.backends.cpu.scores import score
from model.backends.cpu.simd import at, atomic_add, atomic_read, load, load_fp16, store, yield_core
from model.backends.cpu.state import Batch, Buffers, Kind, Phase
from model.backends.cpu.tiles import PANEL

SPINS = 20_000  # after waiting so long for another thread, offer it this core: it may have none
COUNTER_STRIDE = 16  # int64s from one counter to the next, which keeps each in a cache line of its own

Job = tuple[int, NDArray[np.int64], NDArray[Any], Buffers, Batch]  # the arguments of `work`


@inlined
def count_tasks(buffers: Buffers, batch: Batch, phase: Phase, threads: int) -> int:
    rows = batch.rows[phase.picked]
    if phase.kind == Kind.DRAW:
        return len(batch.draws.keys)
    if phase.kind == Kind.CACHE:
        return buffers.layout.heads
    if phase.kind == Kind.ATTEND:
        return len(rows.tile_firsts) * buffers.layout.heads
    if phase.kind < Kind.QKV or len(rows.indices) == 0:
        return len(rows.indices)
    return int(phase.outputs // PANEL) * count_groups(len(rows.indices), threads)


@inlined
def embed(buffers: Buffers, batch: Batch, row: int) -> None:
    token = at(buffers.wte, batch.tokens[row] * buffers.width)
    position = at(buffers.wpe, batch.positions[row] * buffers.width)
    for i in range(0, buffers.width, 16):
        store(buffers.residual, row * buffers.residual.shape[1] + i, load_fp16(token, i) + load(position, i))


@inlined
def run_task(buffers: Buffers, batch: Batch, phase: Phase, task: int, thread: int, threads: int) -> None:
    rows = batch.rows[phase.picked]
    scratch = at(buffers.scratch, thread * buffers.scratch.shape[1])
    vocabulary = buffers.logits.shape[1]
    if phase.kind == Kind.DRAW:
        buffers.drawn[task] = draw(at(buffers.logits, task * vocabulary), vocabulary, batch.draws, task, scratch)
    elif phase.kind == Kind.LOG_SOFTMAX:
        logits = at(buffers.logits, rows.indices[task] * vocabulary)
        log_softmax(logits, vocabulary, at(buffers.logprobs, task * vocabulary))
    elif phase.kind == Kind.SCORE:
        scores = at(batch.scoring.scores, task * batch.scoring.scores.shape[1])
        score(at(buffers.logits, rows.indices[task] * vocabulary), vocabulary, batch.scoring, task, scores)
    elif phase.kind == Kind.EMBED:
        embed(buffers, batch, task)
    elif phase.kind == Kind.CACHE:
        store_head(buffers, batch, phase.layer, task)
    elif phase.kind == Kind.ATTEND:
        attend(buffers, batch, phase, rows, task, scratch)
    elif phase.kind < Kind.QKV:
        pack_row(buffers, phase, rows.indices, task, scratch)
    else:
        unpacked = at(buffers.unpacked, thread * buffers.unpacked.shape[1])
        part = part_for(phase, len(rows.indices), threads, task)
        multiply_panel(buffers, phase, part, scratch, unpacked)
        finish_panel(buffers, phase, rows.indices, part, scratch)


@entry_point
def work(thread: int, counters: NDArray[np.int64], phases: NDArray[Any], buffers: Buffers, batch: Batch) -> None:
    """In each phase a thread takes its own share of the tasks, then what is left of the others' shares."""
    threads = counters.shape[1] - 1
    for number in range(len(phases)):
        phase = phases[number]
        tasks = count_tasks(buffers, batch, phase, threads)
        done = 0
        for turn in range(threads):
            share = (thread + turn) % threads
            first = tasks * share // threads
            end = tasks * (share + 1) // threads
            while True:
                task = first + atomic_add(counters[number, share], 1)
                if task >= end:
                    break
                run_task(buffers, batch, phase, task, thread, threads)
                done += 1
        finished = counters[number, threads]
        atomic_add(finished, done)
        spins = 0
        while atomic_read(finished) < tasks:
            spins += 1
            if spins > SPINS:
                yield_core()


def help_out(jobs: SimpleQueue[Job | None]) -> None:
    while job := jobs.get():
        work(*job)
        del job  # or a sleeping thread would keep a dropped back end's buffers


class ThreadPool:
    """The calling thread and its helpers, which sleep between calls and end when the pool is dropped.

    A ThreadPoolExecutor would refuse work once the main thread has ended, though an engine's thread may outlive that.
    """

    def __init__(self, threads: int) -> None:
        self.queues: list[SimpleQueue[Job | None]] = [SimpleQueue() for _ in range(threads - 1)]
        for jobs in self.queues:
            threading.Thread(target=help_out, args=(jobs,), name="gpt2-kernels", daemon=True).start()
            weakref.finalize(self, jobs.put, None)

    def run(self, phases: NDArray[Any], buffers: Buffers, batch: Batch, alone: bool = False) -> None:
        counters = np.zeros((len(phases), len(self.queues) + 2, COUNTER_STRIDE), np.int64)
        # Nobody waits for a helper to return: one that comes late finds every task taken, and touches nothing.
        for thread, jobs in enumerate([] if alone else self.queues, 1):
            jobs.put((thread, counters, phases, buffers, batch))
        work(0, counters, phases, buffers, batch)
