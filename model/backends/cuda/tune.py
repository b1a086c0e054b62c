"""Finds the fastest tilings for this machine's card.

One product's tiling is varied at a time, and the whole step is timed. A kernel timed alone would mislead: its weights
would stay in the L2 cache, and it would not overlap its neighbours.
"""

import itertools
import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn
from triton.runtime.errors import OutOfResources

from model.backends.cuda.backend import CudaBackend
from model.backends.cuda.card import identify_card
from model.backends.cuda.inputs import StepInputs
from model.backends.cuda.tilings import Product, Table, Tiling, default_tiling, read_table, saved_path, write_table
from model.backends.step import Capacity, Draws, Step, pages_for
from model.networks.config import Config
from model.networks.gpt2 import GPT
from model.progress import progress_bar

log = logging.getLogger("gpt2")

SLOTS = 256
ROWS = 2048
PROMPT = 128  # tokens

SearchSpace = dict[Product, set[Tiling]]


def _grid(*choices: tuple[int, ...]) -> list[Tiling]:
    return [Tiling(*values) for values in itertools.product(*choices)]


THIN = [
    *_grid((16,), (16, 32, 64), (128, 256), (2, 4), (4, 7)),
    *_grid((16,), (16,), (512,), (2, 4), (4, 7)),
    *_grid((32,), (32, 64), (128,), (4,), (5,)),
]
MIDDLE = [
    *_grid((64,), (16, 32, 64, 128), (64, 128), (4,), (4, 6)),
    *_grid((64,), (16, 32), (256,), (4,), (4,)),
    *_grid((64,), (32, 64), (64,), (4,), (8, 10)),
]
WIDE = [*_grid((128,), (64, 128), (64,), (4, 8), (3, 4)), Tiling(128, 256, 64, 8, 3), Tiling(256, 64, 64, 8, 4)]
HEAD = [Tiling(16, 64, 128, 4, 4), *_grid((16, 64), (64, 128), (64,), (4,), (4,)), *WIDE]


def candidates(rows: int, is_head: bool) -> list[Tiling]:
    if is_head:
        return HEAD
    return THIN + MIDDLE if rows <= 64 else MIDDLE + WIDE


def typical_step(rows: int, context: int) -> Step:
    """What a bucket mostly runs: a lone stream in the smallest, decoding rows up to one a slot, and prompts beyond."""
    length = 1 if rows <= SLOTS else PROMPT
    sequences = 1 if rows == 16 else rows // length
    index = np.arange(sequences * length, dtype=np.int32)
    pages = pages_for(length)
    page_table = np.zeros((sequences, pages_for(context)), np.int32)
    page_table[:, :pages] = np.arange(sequences * pages).reshape(sequences, pages)
    return Step(index, index % length, index // length, page_table, index[length - 1 :: length], Draws.greedy(0))


def seconds_for(replay: Callable[[], object]) -> float:
    """The best of three runs, each of four steps."""
    times = []
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(4):
            replay()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / 4)
    return min(times)


def search_space(backend: CudaBackend, inputs: StepInputs) -> SearchSpace:
    """The tilings to try for each of a bucket's products."""
    network = backend.network
    layers = [layer for layer in network.h[0].modules() if isinstance(layer, nn.Linear)]
    if inputs.picks == inputs.rows:  # larger buckets run the head on no more rows
        layers.append(network.lm_head)
    space = {}
    for layer in layers:
        product = Product(inputs.rows, *layer.weight.shape)
        space[product] = {default_tiling(product, backend.card), *candidates(inputs.rows, layer is network.lm_head)}
    return space


def tune_bucket(backend: CudaBackend, inputs: StepInputs, table: Table, advance: Callable[[], object]) -> None:
    """Puts the best tiling for each of this bucket's products into `table`. Calls `advance` for each one tried."""
    logits = backend.forward(typical_step(inputs.rows, backend.network.config.context))
    expected = logits.clone()

    def trial(product: Product, tiling: Tiling) -> float:
        try:
            graphs = backend.record(inputs, table | {product: tiling})
        except OutOfResources:
            return math.inf
        seconds = seconds_for(graphs.forward)
        # Buckets have different tilings, so one that changed a single bit would make tokens depend on the load.
        return seconds if torch.equal(logits, expected) else math.inf

    for product, tilings in search_space(backend, inputs).items():
        times = {}
        for tiling in tilings:
            times[tiling] = trial(product, tiling)
            advance()
        finalists = sorted(times, key=times.__getitem__)[:3]
        table[product] = min(finalists, key=partial(trial, product))  # timed again, since one of them was just lucky


def tune(sizes: list[str], device: str = "cuda") -> Path:
    """Tunes for each named size of GPT-2, and returns the file in which the back end will find the result."""
    configs = [Config.of_size(size) for size in sizes]
    path = saved_path(identify_card(torch.device(device)))
    saved = read_table(path)
    for size, config in zip(sizes, configs, strict=True):
        log.info("Tuning for %s. Each tiling is compiled and timed in turn.", size)
        # Random weights do the same work, and this many layers are enough to overflow the L2 cache.
        network = GPT(replace(config, layers=12 if config.width < 1024 else 6))
        capacity = Capacity(slots=SLOTS, rows=ROWS, picks=SLOTS, pages=SLOTS, vocab_size=config.vocab_size)
        backend = CudaBackend(network, capacity, device, table={})
        spaces = [search_space(backend, graphs.inputs) for graphs in backend.graphs]
        trials = sum(len(tilings) for space in spaces for tilings in space.values())
        table: Table = {}
        with progress_bar(trials, "tiling", shown=True) as advance:
            for graphs in backend.graphs:
                tune_bucket(backend, graphs.inputs, table, partial(advance, 1))
        saved |= table
        write_table(path, saved)
    return path
