"""The data that the kernels share: the table of phases, the memory they work in, and one step's rows."""

import contextlib
import mmap
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from model.backends.step import Floats, Ints


class Kind(IntEnum):
    """What a phase does. Its tasks can run in any order and on any thread; the next phase waits for them all."""

    NORM = 0  # a task is a row: normalise the residual stream, then round it to int16 for the next product
    PACK = 1  # a task is a row: round the activations to int16
    ATTEND = 2  # a task is one head of one tile of rows; in a low tile it does its neighbours' too
    DRAW = 3  # a task is a row of logits
    LOG_SOFTMAX = 4  # likewise
    # The rest are matrix products, named for what happens to the result. A task is a panel of outputs.
    QKV = 5
    RESIDUAL = 6
    LOGITS = 7
    GELU_TANH = 8
    GELU_ERF = 9
    RELU = 10


PHASE = np.dtype(
    [
        ("kind", np.int64),
        ("picked", np.int64),  # 1 if only the picked rows go through this phase
        ("layer", np.int64),
        ("inputs", np.int64),  # a multiple of 16
        ("outputs", np.int64),  # a multiple of PANEL
        ("bits", np.int64),
        ("weights", np.int64),  # where the matrix begins in Memory.weights
        ("floats", np.int64),  # where its gains [inputs], means [inputs] and bias [outputs] begin in Memory.floats
        ("constant", np.float64),  # a norm's eps, or attention's scale
    ]
)
Phase: TypeAlias = Any  # one record of that type


class Memory(NamedTuple):
    """All that lasts from step to step."""

    width: int
    heads: int
    head_width: int  # padded to a multiple of 16
    weights: NDArray[np.uint8]
    floats: Floats
    cache: NDArray[np.uint16]  # [pages, page size] of fp16: see attention.py
    residual: Floats  # [rows, width]
    activations: Floats  # [rows, the widest]: the queries, then attention's result, then the MLP's hidden layer
    packed: NDArray[np.int16]  # [blocks, rows in this phase, BLOCK]: the input of the next product
    packed_scales: Floats  # [blocks, rows in this phase]
    packed_offsets: Floats  # [rows]: each row's product with the matrix's means
    logits: Floats  # [picks, vocabulary]
    logprobs: Floats  # the same
    drawn: Ints  # [picks]
    scratch: Floats  # [threads, enough for any task]
    widened: NDArray[np.uint8]  # [threads, one block at 16 bits]


class Rows(NamedTuple):
    """The rows that go through a phase, and the tiles of attention that hold them."""

    indices: Ints
    tile_firsts: Ints
    tile_counts: Ints


class Batch(NamedTuple):
    """A `Step`, in a form that Numba can take."""

    rows: tuple[Rows, Rows]  # all of them, and the picked ones
    positions: Ints
    slots: Ints
    page_table: Ints
    keys: NDArray[np.int64]
    temperatures: Floats
    top_ks: Ints
    top_ps: Floats
    min_ps: Floats
    typical_ps: Floats


def allocate(shape: tuple[int, ...], dtype: DTypeLike, huge_pages: bool = False) -> tuple[NDArray[Any], mmap.mmap]:
    """Zeros that are aligned for SIMD, and take memory only once they are touched; and the mapping behind them."""
    mapping = mmap.mmap(-1, int(np.prod(shape)) * np.dtype(dtype).itemsize, mmap.MAP_PRIVATE)
    if huge_pages and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a Linux built without them
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(mapping, dtype).reshape(shape), mapping
