"""What weights, activations, queries, keys and values all go through before they are rounded to integers.

A block of them shares one scale, so one outlier would leave the others few bits. Multiplying the block by a Hadamard
matrix spreads the outlier over all of it. Rotating both sides of a dot product so changes it only by a known factor.
"""

from typing import NamedTuple

import numpy as np
from numba import types

from model.backends.cpu.emit import FLOATS, Builder, Value, cases, primitive, read, shuffle, write
from model.backends.cpu.jit import kernel
from model.backends.cpu.simd import Pointer, at, full, larger, largest, load, total


class Limits(NamedTuple):
    """What a block is scaled to fit.

    By the Cauchy-Schwarz inequality, an int32 sum cannot overflow if the two sides' norms multiply to under 2 ** 31.
    Their peaks add up to an int16, for Winograd's inner product (tiles.py).
    """

    peak: int
    norm: float


NORM_LIMIT = 46000.0  # just under sqrt(2 ** 31)
# The tiles multiply 12-bit weights where they lie, at the top of an int16. That leaves the activations 12 bits too.
WEIGHT_LIMITS_12 = Limits(30700, NORM_LIMIT * 4)
ACTIVATION_LIMITS_12 = Limits(2047, NORM_LIMIT / 4)
HADAMARD_SIZES = (256, 64, 16)


@primitive(types.none)
def hadamard(b: Builder, x: Value, size: Value) -> None:
    """The fast Walsh-Hadamard transform, in place: rounds of sums and differences, at doubling distances."""
    for known_size in cases(b, size, HADAMARD_SIZES):
        vectors = [read(b, x, first, FLOATS) for first in range(0, known_size, 16)]
        for distance in (1, 2, 4, 8):  # within a vector
            partners = [lane ^ distance for lane in range(16)]
            signs = FLOATS([-1.0 if lane & distance else 1.0 for lane in range(16)])
            vectors = [b.fadd(shuffle(b, vector, partners), b.fmul(vector, signs)) for vector in vectors]
        distance = 1
        while distance < len(vectors):  # between vectors
            vectors = [
                (b.fsub if i & distance else b.fadd)(vectors[i ^ distance], vector) for i, vector in enumerate(vectors)
            ]
            distance *= 2
        for i, vector in enumerate(vectors):
            write(b, x, 16 * i, vector)


@kernel
def hadamard_size(count: int) -> int:
    """The largest that divides `count`, a multiple of 16. Two rotations multiply values, or a dot product, by it."""
    return 256 if count % 256 == 0 else 64 if count % 64 == 0 else 16


@kernel
def rotate(x: Pointer, count: int) -> None:
    size = hadamard_size(count)
    for first in range(0, count, size):
        hadamard(at(x, first), size)


@kernel
def limits(bits: int) -> Limits:
    return Limits((1 << (min(bits, 15) - 1)) - 1, NORM_LIMIT)


@kernel
def rotate_and_scale(x: Pointer, count: int, limit: Limits) -> float:
    """Rotates a block, and returns the scale to divide it by, so that it fits the limits.

    The scale is NaN if a value is not finite. That is how such a value outlives the rounding.
    """
    rotate(x, count)
    squares = full(0.0)
    peak = full(1e-30)
    for i in range(0, count, 16):
        square = load(x, i) * load(x, i)
        squares = squares + square
        peak = larger(peak, square)
    norm = np.sqrt(total(squares))
    scale: float = max(np.sqrt(largest(peak)) / limit.peak, norm / limit.norm) + 0 * norm
    return scale
