"""Matrix products: rounding their inputs to integers, multiplying, and what happens to the result."""

import numpy as np

from model.backends.cpu.jit import inlined, kernel
from model.backends.cpu.quantise import panel_bytes
from model.backends.cpu.rounding import largest_integer, rotate_and_scale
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
    MULTIPLIES_BYTES,
    ONE_SWEEP_ROWS,
    PANEL,
    TILE_ROWS,
    WIDE_LINE,
    WIDE_ROWS,
    WINOGRAD,
    Tile,
    multiply,
    multiply_and_widen,
    multiply_winograd,
    row_excess,
    sum_weights_excess,
)
from model.backends.step import Ints

READ_AHEAD = 4096  # bytes
WIDENED_BLOCK = BLOCK // 2 * WIDE_LINE  # bytes
WIDENED_BYTES = WIDENED_BLOCK + 4 * PANEL  # a thread's widened block, and then its excess (tiles.py)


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
    scale = rotate_and_scale(h, count, largest_integer(8 if bits == 8 else 16))
    excess = 0
    if MULTIPLIES_BYTES and bits == 8:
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
        if WINOGRAD:
            excess = row_excess(words, count)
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


@inlined
def multiply_panel(buffers: Buffers, phase: Phase, rows: int, panel: int, out: Pointer, widened: Pointer) -> None:
    """out[rows, PANEL] = the packed rows times one panel of the matrix, plus its bias."""
    bias = at(buffers.floats, phase.floats + 2 * phase.inputs + panel * PANEL)
    for row in range(rows):
        for i in range(0, PANEL, 16):
            store(out, row * PANEL + i, load(bias, i) + buffers.packed_offsets[row])

    as_bytes = MULTIPLIES_BYTES and phase.bits == 8
    widens = rows > TILE_ROWS and not as_bytes
    tiles = -(-rows // (WIDE_ROWS if widens else TILE_ROWS))
    row_bytes = BLOCK if as_bytes else 2 * BLOCK
    excess = at(widened, WIDENED_BLOCK)
    # The tiles share out the prefetching of the next block, so that memory is busy all the while.
    pace = 2 * -(-panel_bytes(BLOCK, phase.bits) // (BLOCK * tiles))
    block = at(buffers.weights, phase.weights + panel * panel_bytes(phase.inputs, phase.bits))
    for first in range(0, phase.inputs, BLOCK):
        inputs = min(BLOCK, phase.inputs - first)
        following = at(block, panel_bytes(inputs, phase.bits))
        # A lone sweep reads the block in order. Otherwise, the first one already needs all of it.
        ahead = at(block if rows <= ONE_SWEEP_ROWS else following, READ_AHEAD)
        row = 0
        for number in range(tiles):
            height = min(WIDE_ROWS, rows - row) if widens else -(-(rows - row) // (tiles - number))
            place = first // BLOCK * rows + row
            reads_widened = widens and number > 0
            tile = Tile(
                rows=height,
                inputs=inputs,
                out=at(out, row * PANEL),
                x=at(buffers.packed, place * row_bytes),
                x_scales=at(buffers.packed_scales, place),
                x_excess=at(buffers.packed_excess, place),
                weights=widened if reads_widened else at(block, 4 * PANEL),
                bits=16 if reads_widened else phase.bits,
                scales=block,
                ahead=at(ahead, number * pace * inputs // 2),
                pace=pace,
            )
            if widens and number == 0:
                multiply_and_widen(tile, widened)
            elif WINOGRAD and widens and height == WIDE_ROWS:
                if number == 1:
                    sum_weights_excess(tile, excess)
                multiply_winograd(tile, excess)
            else:
                multiply(tile)
            row += height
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
def finish_panel(buffers: Buffers, phase: Phase, rows: Ints, panel: int, out: Pointer) -> None:
    """Sends a panel's results where the phase's kind says."""
    kind = phase.kind
    target = buffers.residual if kind == Kind.RESIDUAL else buffers.activations
    if kind == Kind.LOGITS:
        target = buffers.logits
    for index in range(len(rows)):
        row = index if kind == Kind.LOGITS else rows[index]
        results = at(target, row * target.shape[1] + panel * PANEL)
        for i in range(0, PANEL, 16):
            y = load(out, index * PANEL + i)
            if kind == Kind.RESIDUAL:
                y = load(results, i) + y
            elif kind == Kind.GELU_TANH:
                y = gelu_tanh(y)
            elif kind == Kind.GELU_ERF:
                y = gelu_erf(y)
            elif kind == Kind.RELU:
                y = larger(0.0, y)  # in this order, NaN stays NaN
            store(results, i, y)
