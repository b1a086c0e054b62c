"""Turns an fp32 matrix into the integers that the tiles read. It needs no calibration data.

Four exact rearrangements come first, and they are why so few bits are enough:

- A layer norm's gain and bias move into the matrix that follows it.
- Each input's mean weight is taken out. The kernel adds the means' product with the row, in fp32, to every output.
- Each input's weights are levelled to the same size, and the activation takes the factor.
- Each block of inputs is rotated (rounding.py), and so is the activation. The inputs get random signs before that, or
  activations that are mostly positive would add up to an outlier of their own.

A matrix is stored panel by panel, and a panel block by block: a header (tiles.py), then the block's lines.
"""

import hashlib
from typing import NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from model.backends.cpu.emit import Builder, Value, cases, primitive, read
from model.backends.cpu.formats import CACHE_LINE
from model.backends.cpu.jit import entry_point, kernel, shared
from model.backends.cpu.lines import LANES, PAIRS, write_line
from model.backends.cpu.rounding import WEIGHT_LIMITS_12, hadamard_size, limits, rotate_and_scale
from model.backends.cpu.simd import Pointer, as_floats, as_int32, at, load, store_int16
from model.backends.cpu.tiles import (
    BLOCK,
    BYTE_OFFSET,
    PANEL,
    header_bytes,
    place_in_line,
    uses_bytes,
    uses_winograd,
    winograd_excess,
)
from model.backends.step import Floats, round_up

Bytes = NDArray[np.uint8]


class Matrix(NamedTuple):
    """y = (norm(x) * gain + shift) @ weight + bias."""

    weight: Floats  # [inputs, outputs], with any strides
    bias: Floats
    gain: Floats
    shift: Floats

    def whole_bias(self) -> Floats:
        """With the shift's share."""
        return self.bias + np.einsum("k,kn->n", self.shift, self.weight) if self.shift.any() else self.bias


class BlockScratch(NamedTuple):
    block: Floats  # [PANEL, BLOCK and some padding]
    rounded: NDArray[np.int16]  # the same, with the outputs in the order of a line
    line: NDArray[np.int16]  # [2 * PANEL]


@shared
def panel_bytes(inputs: int, bits: int) -> int:
    """`inputs` is a multiple of 16. The last block may be short."""
    return -(-inputs // BLOCK) * header_bytes(bits) + inputs * PANEL * bits // 8


def stored_bytes(inputs: int, outputs: int, bits: int) -> int:
    return round_up(outputs // PANEL * panel_bytes(inputs, bits), CACHE_LINE)


@primitive(types.none)
def store_line(b: Builder, stored: Value, line: Value, bits: Value) -> None:
    for known_bits in cases(b, bits, (8, 12, 16)):
        write_line(b, stored, [read(b, line, 2 * LANES * i, PAIRS) for i in range(4)], known_bits)


@kernel
def share_low_bits(rounded: NDArray[np.int16], count: int) -> None:
    """Makes four outputs' weights fit a 12-bit line (lines.py), in such a way that three need no unpacking.

    The fourth's bits take the others' low bits. Each of those then gets the top bits that bring the whole int16 nearest
    to its true value, which is as near as plain rounding to 12 bits would be.
    """
    for lane in range(LANES):
        for k in range(count):
            fourth = (rounded[3 * LANES + lane, k] + 8) >> 4
            rounded[3 * LANES + lane, k] = fourth << 4
            for register in range(3):
                n = register * LANES + lane
                low = (fourth >> (8 - 4 * register)) & 15
                rounded[n, k] = (rounded[n, k] - low + 8) & ~15 | low


@kernel
def store_block(stored: Pointer, scratch: BlockScratch, count: int, bits: int) -> None:
    """Rotates and rounds the first `count` inputs of the scratch block, each output with its own scale."""
    block, rounded, line = scratch
    for output in range(PANEL):
        n = place_in_line(output)
        weights = at(block, output * block.shape[1])
        scale = rotate_and_scale(weights, count, WEIGHT_LIMITS_12 if bits == 12 else limits(bits))
        as_floats(stored)[n] = scale / hadamard_size(count)
        for k in range(0, count, 16):
            store_int16(rounded, n * rounded.shape[1] + k, load(weights, k) * (1 / scale))
    if bits == 12:
        share_low_bits(rounded, count)
    if uses_winograd(bits):
        for n in range(PANEL):
            as_int32(stored)[PANEL + n] = winograd_excess(at(rounded, n * rounded.shape[1]), count)
    lines = at(stored, header_bytes(bits))
    if uses_bytes(bits):
        for k in range(0, count, 4):
            for n in range(PANEL):
                for i in range(4):
                    lines[k * PANEL + 4 * n + i] = rounded[n, k + i] + BYTE_OFFSET
    else:
        for k in range(0, count, 2):
            for n in range(PANEL):
                line[2 * n] = rounded[n, k]
                line[2 * n + 1] = rounded[n, k + 1]
            store_line(at(lines, k * PANEL * bits // 8), line, bits)


@entry_point
def store_matrix(
    stored: Bytes, weight: Floats, means: Floats, factors: Floats, bits: int, scratch: BlockScratch
) -> None:
    """Stores (weight - means) * factors, padded with zeros."""
    inputs, outputs = weight.shape
    padded = -(-inputs // 16) * 16
    block = scratch.block
    for first in range(0, padded, BLOCK):
        count = min(BLOCK, padded - first)
        for column in range(0, outputs, PANEL):
            height = min(count, inputs - first)
            width = min(PANEL, outputs - column)
            if height < count or width < PANEL:
                block.fill(0)
            for n in range(width):
                for k in range(height):
                    block[n, k] = (weight[first + k, column + n] - means[first + k]) * factors[first + k]
            place = column // PANEL * panel_bytes(padded, bits) + panel_bytes(first, bits)
            store_block(at(stored, place), scratch, count, bits)


def random_signs(count: int) -> Floats:
    """From a hash, which unlike NumPy's generators is the same in every version."""
    noise = np.frombuffer(hashlib.shake_128(b"signs").digest(count), np.uint8)
    return np.where(noise & 1, np.float32(1), np.float32(-1))


def quantise(matrix: Matrix, bits: int, stored: Bytes, gains: Floats, means: Floats, bias: Floats) -> None:
    """Fills the last four arrays, so that y = rotate(h) @ stored + h @ means + bias, where h = norm(x) * gains.

    einsum, unlike BLAS, sums in the same order with any number of threads.
    """
    weight = matrix.weight
    inputs, outputs = weight.shape
    mean = np.einsum("kn->k", weight) / outputs
    squares = np.einsum("kn,kn->k", weight, weight) / outputs
    spread = (np.sqrt(np.maximum(squares - mean * mean, 1e-4 * squares)) + 1e-12) * random_signs(inputs)
    gains[:inputs] = matrix.gain * spread
    means[:inputs] = mean / spread
    bias[:outputs] = matrix.whole_bias()
    shape = PANEL, BLOCK + 16  # the padding keeps a column's values out of each other's cache sets
    scratch = BlockScratch(np.empty(shape, np.float32), np.empty(shape, np.int16), np.empty(2 * PANEL, np.int16))
    store_matrix(stored, weight, mean, 1 / spread, bits, scratch)
