"""Turns an fp32 matrix into the integers that the tiles read. It needs no calibration data.

Three exact rearrangements come first, and they are why so few bits are enough:

- A layer norm's gain and bias move into the matrix that follows it.
- Each input's mean weight is taken out. The kernel adds the means' product with the row, in fp32, to every output.
- Each input's weights are levelled to the same size, and the activation takes the factor. Outliers thus end up in
  the activations, which have 16 bits.

A matrix is stored panel by panel, and a panel block by block: PANEL fp32 scales, then the block's lines.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from model.backends.cpu.simd import SOURCE_DIGEST, entry_point, kernel
from model.backends.cpu.tiles import BLOCK, LANES, PANEL
from model.backends.step import Floats

# A block of weights and a block of activations are each scaled to a 2-norm of at most this, just under sqrt(2 ** 31).
# By the Cauchy-Schwarz inequality no int32 sum can then overflow.
NORM_LIMIT = 46000.0

Bytes = NDArray[np.uint8]


class Matrix(NamedTuple):
    """y = (norm(x) * gain + shift) @ weight + bias."""

    weight: Floats  # [inputs, outputs], with any strides
    bias: Floats
    gain: Floats
    shift: Floats


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@kernel
def block_bytes(inputs: int, bits: int) -> int:
    return 4 * PANEL + inputs * PANEL * bits // 8


@kernel
def panel_bytes(inputs: int, bits: int) -> int:
    """`inputs` is a multiple of 16. The last block may be short."""
    return -(-inputs // BLOCK) * 4 * PANEL + inputs * PANEL * bits // 8


def stored_bytes(inputs: int, outputs: int, bits: int) -> int:
    size: int = panel_bytes.py_func(inputs, bits)  # type: ignore[attr-defined]
    return round_up(outputs // PANEL * size, 64)


@kernel
def store_line(stored: Bytes, line: NDArray[np.int16], bits: int) -> None:
    """`tiles.emit_line` reads it."""
    size = 2 * LANES  # int16 in a register
    if bits == 8:
        for i in range(4 * size):
            stored[i] = line[i]
        return
    words = stored.view(np.int16)
    if bits == 16:
        for i in range(4 * size):
            words[i] = line[i]
        return
    for register in range(3):
        for i in range(size):
            nibble = (line[3 * size + i] >> (8 - 4 * register)) & 15
            words[register * size + i] = (line[register * size + i] << 4) | nibble


@kernel
def store_block(stored: Bytes, block: Floats, bits: int, sums: Floats, line: NDArray[np.int16]) -> None:
    """Scales and rounds a block [inputs, PANEL], each output by its own scale."""
    scales, peaks, squares = stored[: 4 * PANEL].view(np.float32), sums[0], sums[1]
    for n in range(PANEL):
        peaks[n] = squares[n] = 0
    for k in range(len(block)):
        for n in range(PANEL):
            peaks[n] = max(peaks[n], abs(block[k, n]))
            squares[n] += block[k, n] * block[k, n]
    for n in range(PANEL):
        scales[n] = max(peaks[n] / ((1 << (bits - 1)) - 1), np.sqrt(squares[n]) / NORM_LIMIT, 1e-20)
        peaks[n] = 1 / scales[n]
    size = PANEL * bits // 4
    for pair in range(len(block) // 2):
        for n in range(PANEL):
            line[2 * n] = np.int32(np.rint(block[2 * pair, n] * peaks[n]))
            line[2 * n + 1] = np.int32(np.rint(block[2 * pair + 1, n] * peaks[n]))
        store_line(stored[4 * PANEL + pair * size :][:size], line, bits)


def _compile(digest: str) -> Callable[..., None]:
    @entry_point
    def store_matrix(
        stored: Bytes,
        weight: Floats,
        means: Floats,
        factors: Floats,
        bits: int,
        block: Floats,
        sums: Floats,
        line: NDArray[np.int16],
    ) -> None:
        """Stores (weight - means) * factors, padded with zeros. The last three arguments are scratch space."""
        len(digest)
        inputs, outputs = weight.shape
        padded = -(-inputs // 16) * 16
        for first in range(0, padded, BLOCK):
            count = min(BLOCK, padded - first)
            for column in range(0, outputs, PANEL):
                part = weight[first : first + count, column : column + PANEL]
                if part.size < count * PANEL:
                    block.fill(0)
                for k in range(part.shape[0]):
                    mean, factor = means[first + k], factors[first + k]
                    for n in range(part.shape[1]):
                        block[k, n] = (part[k, n] - mean) * factor
                place = column // PANEL * panel_bytes(padded, bits) + first // BLOCK * block_bytes(BLOCK, bits)
                store_block(stored[place:], block[:count], bits, sums, line)

    return store_matrix


_store_matrix = _compile(SOURCE_DIGEST)


def quantise(matrix: Matrix, bits: int, stored: Bytes, gains: Floats, means: Floats, bias: Floats) -> None:
    """Fills the last four arrays, so that y = h @ stored + h @ means + bias, where h = norm(x) * gains.

    einsum, unlike BLAS, sums in the same order on every machine and with any number of threads.
    """
    weight = matrix.weight
    inputs, outputs = weight.shape
    mean = np.einsum("kn->k", weight) / outputs
    squares = np.einsum("kn,kn->k", weight, weight) / outputs
    spread = np.sqrt(np.maximum(squares - mean * mean, 1e-4 * squares)) + 1e-12
    gains[:inputs], means[:inputs] = matrix.gain * spread, mean / spread
    bias[:outputs] = matrix.bias + np.einsum("k,kn->n", matrix.shift, weight) if matrix.shift.any() else matrix.bias
    scratch = np.empty((BLOCK, PANEL), np.float32), np.empty((2, PANEL), np.float32), np.empty(2 * PANEL, np.int16)
    _store_matrix(stored, weight, mean, 1 / spread, bits, *scratch)
