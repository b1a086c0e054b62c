"""Matrix products: rounding their inputs to integers, multiplying, and what happens to the result."""

from typing import NamedTuple

import numpy as np

from model.backends.cpu.jit import inlined, kernel
from model.backends.cpu.quantise import panel_bytes
from model.backends.cpu.rounding import ACTIVATION_LIMITS_12, limits, rotate_and_scale
from model.backends.cpu.simd import (
    LOG2_E,
    Pointer,
    Vec,
    as_int16,
    at,
    exp2,
    full,
    keep_first,
    larger,
    load,
    store,
    store_int8,
    store_int16,
    total,
)
from model.backends.cpu.state import Buffers, Kind, Phase
from model.backends.cpu.tiles import (
    BLOCK,
    BYTE_OFFSET,
    ONE_SWEEP_ROWS,
    PANEL,
    Tile,
    load_outputs,
    multiply,
    tallest_tile,
    uses_bytes,
    uses_winograd,
    winograd_excess,
)
from model.backends.step import Ints

READ_AHEAD = 4096  # bytes
GROUP_ROWS = 64  # the fewest that are worth reading the weights once more for


def scratch_floats(rows: int) -> int:
    return max(BLOCK, rows * PANEL)


@kernel
def moments(x: Pointer, width: int) -> tuple[float, float]:
    """The mean and the variance."""
    sums = full(0.0)
    for i in range(0, width, 16):
        sums = sums + keep_first(load(x, i), width - i, 0.0)
    mean = total(sums) / width
    squares = full(0.0)
    for i in range(0, width, 16):
        deviation = keep_first(load(x, i) - mean, width - i, 0.0)
        squares = squares + deviation * deviation
    return mean, total(squares) / width


@kernel
def pack_block(packed: Pointer, place: int, h: Pointer, count: int, bits: int) -> tuple[float, int]:
    """Rounds one block of one row, for weights of so many bits. Returns its scale and its excess (tiles.py)."""
    scale = rotate_and_scale(h, count, ACTIVATION_LIMITS_12 if bits == 12 else limits(bits))
    excess = 0
    if uses_bytes(bits):
        octets = at(packed, place * BLOCK)
        for i in range(0, count, 16):
            store_int8(octets, i, load(h, i) * (1 / scale))
        for i in range(count):
            excess += int(np.int8(octets[i]))
        excess *= BYTE_OFFSET
    else:
        words = as_int16(at(packed, 2 * place * BLOCK))
        for i in range(0, count, 16):
            store_int16(words, i, load(h, i) * (1 / scale))
        if uses_winograd(bits):
            excess = winograd_excess(words, count)
    return scale, excess


@inlined
def pack_row(buffers: Buffers, phase: Phase, rows: Ints, index: int, scratch: Pointer) -> None:
    """Rounds a row to integers, a block at a time, after a layer norm if the phase has one."""
    source = buffers.residual if phase.kind == Kind.NORM else buffers.activations
    x = at(source, rows[index] * source.shape[1])
    width = phase.inputs
    mean = 0.0
    shrink = 1.0
    if phase.kind == Kind.NORM:
        width = buffers.width
        mean, variance = moments(x, width)
        shrink = 1 / np.sqrt(variance + phase.constant) + 0 * variance  # NaN, not 0, if the variance overflows
    gains = at(buffers.floats, phase.floats)
    means = at(gains, phase.inputs)
    offset = full(0.0)
    for first in range(0, phase.inputs, BLOCK):
        count = min(BLOCK, phase.inputs - first)
        for i in range(first, first + count, 16):
            h = keep_first((load(x, i) - mean) * shrink * load(gains, i), width - i, 0.0)  # padding holds anything
            store(scratch, i - first, h)
            offset = offset + h * load(means, i)
        place = first // BLOCK * len(rows) + index
        scale, excess = pack_block(at(buffers.packed, 0), place, scratch, count, phase.bits)
        buffers.packed_scales[place] = scale
        buffers.packed_excess[place] = excess
    buffers.packed_offsets[index] = total(offset)


class Part(NamedTuple):
    """A task's part of a product: one panel of outputs, for one group of rows."""

    panel: int
    first_row: int  # among those that go through the phase
    rows: int
    all_rows: int


@kernel
def count_groups(rows: int, threads: int) -> int:
    """With many rows, each thread keeps to its own, so that activations need not travel between cores' caches."""
    return max(min(rows // GROUP_ROWS, threads), 1)


@inlined
def part_for(phase: Phase, rows: int, threads: int, task: int) -> Part:
    group, panel = divmod(task, phase.outputs // PANEL)
    groups = count_groups(rows, threads)
    height = tallest_tile(phase.bits)
    tiles = -(-rows // height)
    first = tiles * group // groups * height
    end = min(tiles * (group + 1) // groups * height, rows)
    return Part(panel, first, end - first, rows)


@inlined
def multiply_panel(buffers: Buffers, phase: Phase, part: Part, out: Pointer, unpacked: Pointer) -> None:
    """out[rows, PANEL] = the packed rows times one panel of the matrix."""
    panel, first_row, rows, all_rows = part
    for row in range(rows):
        for i in range(0, PANEL, 16):
            store(out, row * PANEL + i, buffers.packed_offsets[first_row + row])

    height = tallest_tile(phase.bits)
    tiles = -(-rows // height)
    row_bytes = BLOCK if uses_bytes(phase.bits) else 2 * BLOCK
    # The tiles share out the prefetching of the next block, so that memory is busy all the while.
    pace = 2 * -(-panel_bytes(BLOCK, phase.bits) // (BLOCK * tiles))
    block = at(buffers.weights, phase.weights + panel * panel_bytes(phase.inputs, phase.bits))
    for first in range(0, phase.inputs, BLOCK):
        inputs = min(BLOCK, phase.inputs - first)
        following = at(block, panel_bytes(inputs, phase.bits))
        # A lone sweep reads the block in order. Otherwise, the first one already needs all of it.
        ahead = at(block if rows <= min(height, ONE_SWEEP_ROWS) else following, READ_AHEAD)
        for number in range(tiles):
            row = number * height
            place = first // BLOCK * all_rows + first_row + row
            tile = Tile(
                rows=min(height, rows - row),
                inputs=inputs,
                out=at(out, row * PANEL),
                x=at(buffers.packed, place * row_bytes),
                x_scales=at(buffers.packed_scales, place),
                x_excess=at(buffers.packed_excess, place),
                block=block,
                bits=phase.bits,
                is_first=int(number == 0),
                unpacked=unpacked,
                ahead=at(ahead, number * pace * inputs // 2),
                pace=pace,
            )
            multiply(tile)
        block = following


@kernel
def gelu_tanh(x: Vec) -> Vec:
    """x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x ** 3))"""
    return x / (exp2(x * (x * x * -0.10294324 - 2.3022082)) + 1.0)


@kernel
def gelu_erf(x: Vec) -> Vec:
    """relu(x) - |x| * erfc(|x| / sqrt(2)) / 2, with erfc by formula 7.1.26 of Abramowitz and Stegun (to 2e-7)."""
    size = larger(x, 0.0 - x)
    t = 1.0 / (size * (0.3275911 / np.sqrt(2)) + 1.0)
    series = t * (t * (t * (t * (t * 1.061405429 - 1.453152027) + 1.421413741) - 0.284496736) + 0.254829592)
    return larger(0.0, x) - size * series * exp2(x * x * (-LOG2_E / 2)) * 0.5


@inlined
def finish_panel(buffers: Buffers, phase: Phase, rows: Ints, part: Part, out: Pointer) -> None:
    """Adds the bias, and sends a panel's results where the phase's kind says."""
    bias = at(buffers.floats, phase.floats + 2 * phase.inputs + part.panel * PANEL)
    kind = phase.kind
    target = buffers.residual if kind == Kind.RESIDUAL else buffers.activations
    if kind == Kind.LOGITS:
        target = buffers.logits
    for index in range(part.rows):
        row = part.first_row + index if kind == Kind.LOGITS else rows[part.first_row + index]
        results = at(target, row * target.shape[1] + part.panel * PANEL)
        for i in range(0, PANEL, 16):
            y = load_outputs(at(out, index * PANEL), i) + load(bias, i)
            if kind == Kind.RESIDUAL:
                y = load(results, i) + y
            elif kind == Kind.GELU_TANH:
                y = gelu_tanh(y)
            elif kind == Kind.GELU_ERF:
                y = gelu_erf(y)
            elif kind == Kind.RELU:
                y = larger(0.0, y)  # in this order, NaN stays NaN
            store(results, i, y)
