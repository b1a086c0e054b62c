"""The data that the kernels share: the table of phases, the buffers they work in, and one step's rows."""

import contextlib
import mmap
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from model.backends.cpu.formats import CacheLayout
from model.backends.step import Floats, Ints


class Kind(IntEnum):
    """What a phase does. Its tasks can run in any order and on any thread; the next phase waits for them all."""

    NORM = 0  # a task is a row: normalise the residual stream, then round it to integers for the next product
    PACK = 1  # a task is a row: round the activations to integers
    CACHE = 2  # a task is a head: store every row's key and value
    ATTEND = 3  # a task is one head of one tile of rows; in a low tile it does its neighbours' too
    DRAW = 4  # a task is a row of logits
    LOG_SOFTMAX = 5  # likewise
    SCORE = 6  # likewise
    EMBED = 7  # a task is a row
    # The rest are matrix products, named for what happens to the result. A task is a `linear.Part`.
    QKV = 8
    RESIDUAL = 9
    LOGITS = 10
    GELU_TANH = 11
    GELU_ERF = 12
    RELU = 13


PHASE = np.dtype(
    [
        ("kind", np.int64),
        ("picked", np.int64),  # 1 if only the picked rows go through this phase
        ("layer", np.int64),
        ("inputs", np.int64),  # a multiple of 16
        ("outputs", np.int64),  # a multiple of PANEL
        ("bits", np.int64),
        ("weights", np.int64),  # where the matrix begins in Buffers.weights
        ("floats", np.int64),  # where its gains [inputs], means [inputs] and bias [outputs] begin in Buffers.floats
        ("constant", np.float64),  # a norm's eps, or attention's scale
    ]
)
Phase: TypeAlias = Any  # one record of that type


class Buffers(NamedTuple):
    """All that lasts from step to step."""

    width: int
    layout: CacheLayout
    wte: NDArray[np.uint16]  # [vocabulary * width] of fp16
    wpe: Floats  # [context * width]
    weights: NDArray[np.uint8]
    floats: Floats
    cache: NDArray[np.uint8]  # [pages, bytes in a page]: see cache.py
    residual: Floats  # [rows, width]
    activations: Floats  # [rows, the widest]: queries, keys and values, then attention's result, then the MLP's
    packed: NDArray[np.uint8]  # [blocks, rows in this phase, BLOCK] of int16 or int8: the input of the next product
    packed_scales: Floats  # [blocks, rows in this phase]
    packed_excess: Ints  # the same: see tiles.Tile
    packed_offsets: Floats  # [rows]: each row's product with the matrix's means
    logits: Floats  # [picks, vocabulary]
    logprobs: Floats  # the same
    drawn: Ints  # [picks]
    scratch: Floats  # [threads, enough for any task]
    unpacked: NDArray[np.uint8]  # [threads, one block of weights]: see tiles.UNPACKED


class Rows(NamedTuple):
    """The rows that go through a phase, and the tiles of attention that hold them."""

    indices: Ints
    tile_firsts: Ints
    tile_counts: Ints


class DrawSettings(NamedTuple):
    """A step's `Draws`, in a form that Numba can take."""

    keys: NDArray[np.int64]
    temperatures: Floats
    top_ks: Ints
    top_ps: Floats
    min_ps: Floats
    typical_ps: Floats


class ScoreSettings(NamedTuple):
    """A `ScoreQuery`, in a form that Numba can take."""

    targets: Ints
    boundaries: Floats  # empty if they are not wanted
    wants_details: bool
    scores: Floats  # [picks, columns]: the results


NO_SCORES = ScoreSettings(np.zeros(0, np.int32), np.zeros(0, np.float32), False, np.zeros((0, 0), np.float32))


class Batch(NamedTuple):
    """A `Step`, in a form that Numba can take."""

    rows: tuple[Rows, Rows]  # all of them, and the picked ones
    tokens: Ints
    positions: Ints
    slots: Ints
    page_table: Ints
    draws: DrawSettings
    scoring: ScoreSettings = NO_SCORES


def allocate(shape: tuple[int, ...], dtype: DTypeLike, huge_pages: bool = False) -> tuple[NDArray[Any], mmap.mmap]:
    """Zeros that are aligned for SIMD, and take memory only once they are touched; and the mapping behind them."""
    mapping = mmap.mmap(-1, int(np.prod(shape)) * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE)
    if huge_pages and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a Linux built without them
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, dtype).reshape(shape), mapping
