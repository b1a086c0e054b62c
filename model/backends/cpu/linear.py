"""Matrix products: rounding their inputs to int16, multiplying, and what happens to the result."""

import numpy as np

from model.backends.cpu.attention import store_key_or_value
from model.backends.cpu.quantise import NORM_LIMIT, block_bytes, panel_bytes
from model.backends.cpu.simd import (
    LOG2_E,
    Pointer,
    Vec,
    at,
    exp2,
    fma,
    full,
    inlined,
    kernel,
    larger,
    largest,
    load,
    store,
    store_int16,
    total,
)
from model.backends.cpu.state import Batch, Kind, Memory, Phase
from model.backends.cpu.tiles import (
    BLOCK,
    PANEL,
    READ_AHEAD,
    TILE_ROWS,
    multiply_and_widen,
    multiply_stored,
    multiply_widened,
)
from model.backends.step import Ints


@kernel
def moments(x: Pointer, width: int) -> tuple[float, float]:
    """The mean and the variance."""
    whole, sums, squares = width // 16 * 16, full(0.0), full(0.0)
    for i in range(0, whole, 16):
        sums = sums + load(x, i)
    mean = total(sums)
    for i in range(whole, width):
        mean += x[i]
    mean /= width
    for i in range(0, whole, 16):
        squares = fma(load(x, i) - mean, load(x, i) - mean, squares)
    variance = total(squares)
    for i in range(whole, width):
        variance += (x[i] - mean) * (x[i] - mean)
    return mean, variance / width


@kernel
def pack_row(memory: Memory, phase: Phase, rows: Ints, index: int, scratch: Pointer) -> None:
    """Rounds a row to int16, a block at a time, after a layer norm if the phase has one."""
    source = memory.residual if phase.kind == Kind.NORM else memory.activations
    x, mean, shrink = at(source, rows[index] * source.shape[1]), 0.0, 1.0
    if phase.kind == Kind.NORM:
        mean, variance = moments(x, memory.width)
        shrink = 1 / np.sqrt(variance + phase.constant)
    gains, means = at(memory.floats, phase.floats), at(memory.floats, phase.floats + phase.inputs)
    offset = full(0.0)
    for first in range(0, phase.inputs, BLOCK):
        count, squares, peak = min(BLOCK, phase.inputs - first), full(0.0), full(1e-30)
        for i in range(0, count, 16):
            h = (load(x, first + i) - mean) * shrink * load(gains, first + i)
            store(scratch, i, h)
            squares, peak, offset = fma(h, h, squares), larger(h * h, peak), fma(h, load(means, first + i), offset)
        scale = max(np.sqrt(total(squares)) / NORM_LIMIT, np.sqrt(largest(peak)) / 32700)
        place = first // BLOCK * len(rows) + index
        memory.packed_scales[place] = scale
        for i in range(0, count, 16):
            store_int16(memory.packed, place * BLOCK + i, load(scratch, i) * (1 / scale))
    memory.packed_offsets[index] = total(offset)


@inlined
def multiply_panel(memory: Memory, phase: Phase, rows: int, panel: int, out: Pointer, wide: Pointer) -> None:
    """out[rows, PANEL] = the packed rows times one panel of the matrix, plus its bias."""
    bias = at(memory.floats, phase.floats + 2 * phase.inputs + panel * PANEL)
    for row in range(rows):
        for i in range(0, PANEL, 16):
            store(out, row * PANEL + i, load(bias, i) + memory.packed_offsets[row])
    block = at(memory.weights, phase.weights + panel * panel_bytes(phase.inputs, phase.bits))
    tiles = -(-rows // TILE_ROWS)
    # The tiles share out the prefetching of the next block, so that memory is busy all the while.
    pace = 2 * -(-block_bytes(BLOCK, phase.bits) // (BLOCK * tiles))
    for first in range(0, phase.inputs, BLOCK):
        lines, place = min(BLOCK, phase.inputs - first) // 2, first // BLOCK * rows
        x, x_scales = at(memory.packed, place * BLOCK), at(memory.packed_scales, place)
        following = at(block, block_bytes(2 * lines, phase.bits))
        if tiles == 1:
            multiply_stored(rows, phase.bits, lines, out, x, x_scales, block)
        else:
            multiply_and_widen(phase.bits, lines, out, x, x_scales, block, wide, at(following, READ_AHEAD), pace)
            row = TILE_ROWS
            for tile in range(1, tiles):
                height = -(-(rows - row) // (tiles - tile))
                sums, ahead = at(out, row * PANEL), at(following, READ_AHEAD + lines * pace * tile)
                multiply_widened(height, lines, sums, at(x, row * BLOCK), at(x_scales, row), block, wide, ahead, pace)
                row += height
        block = following


@kernel
def gelu_tanh(x: Vec) -> Vec:
    """x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x ** 3))"""
    return x / (exp2(x * fma(x * x, -0.10294324, -2.3022082)) + 1.0)


@kernel
def gelu_erf(x: Vec) -> Vec:
    """relu(x) - |x| * erfc(|x| / sqrt(2)) / 2, with erfc by formula 7.1.26 of Abramowitz and Stegun (to 2e-7)."""
    size = larger(x, 0.0 - x)
    t = 1.0 / fma(size, 0.3275911 / np.sqrt(2), 1.0)
    series = t * fma(t, fma(t, fma(t, fma(t, 1.061405429, -1.453152027), 1.421413741), -0.284496736), 0.254829592)
    return larger(x, 0.0) - size * series * exp2(x * x * (-LOG2_E / 2)) * 0.5


@kernel
def finish_panel(memory: Memory, batch: Batch, phase: Phase, rows: Ints, panel: int, out: Pointer) -> None:
    """Sends a panel's results where the phase's kind says."""
    kind, queries = phase.kind, memory.heads * memory.head_width
    for i in range(0, PANEL, 16):
        column = panel * PANEL + i
        for index in range(len(rows)):
            y, row = load(out, index * PANEL + i), rows[index]
            if kind == Kind.LOGITS:
                store(memory.logits, index * memory.logits.shape[1] + column, y)
            elif kind == Kind.RESIDUAL:
                x = at(memory.residual, row * memory.residual.shape[1])
                store(x, column, load(x, column) + y)
            elif kind != Kind.QKV or column < queries:
                if kind == Kind.GELU_TANH:
                    y = gelu_tanh(y)
                elif kind == Kind.GELU_ERF:
                    y = gelu_erf(y)
                elif kind == Kind.RELU:
                    y = larger(y, 0.0)
                store(memory.activations, row * memory.activations.shape[1] + column, y)
            elif column < 3 * queries:
                store_key_or_value(memory, batch, phase.layer, row, column - queries, y)
