"""The innermost loops of the matrix products, where most of the time goes. They keep a tile of sums in registers.

Here a line (lines.py) is two inputs across a *panel* of outputs, or four inputs where the machine multiplies bytes.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from model.backends.cpu.emit import (
    F32,
    I16,
    I32,
    I64,
    INTS,
    Builder,
    Value,
    call,
    cases,
    emit_prefetch,
    loop,
    offset,
    primitive,
    read,
    shuffle,
    splat,
    write,
)
from model.backends.cpu.formats import CACHE_LINE
from model.backends.cpu.instructions import INSTRUCTIONS
from model.backends.cpu.lines import (
    BYTES,
    LANES,
    PAIR_SUMS,
    SUMS,
    add_products,
    join_sums,
    read_inputs,
    read_line,
)

PANEL = 4 * LANES  # outputs in a line
BLOCK = 256  # inputs that share a scale
WIDE_LINE = 4 * PANEL  # bytes in a line of int16 pairs, or of four int8s
SCALES = ir.VectorType(F32, LANES)
MOST_SUMS = INSTRUCTIONS.registers - 8  # registers that a whole line and its inputs leave free
ONE_SWEEP_ROWS = MOST_SUMS * LANES // (4 * PAIR_SUMS.count)

MULTIPLIES_BYTES = bool(INSTRUCTIONS.dot_bytes)
BYTE_OFFSET = INSTRUCTIONS.byte_offset
PAIR_BITS = (12, 16) if MULTIPLIES_BYTES else (8, 12, 16)  # the weights that are widened to int16

WINOGRAD = INSTRUCTIONS.winograd
WINOGRAD_LINES = (0, 3, 6)  # of every eight lines, those that share a multiplication with the next
TILE_ROWS = 6
WIDE_ROWS = 4 if WINOGRAD else TILE_ROWS  # in a tile that writes or reads a widened block


class Tile(NamedTuple):
    """out[rows, PANEL] += x[rows, inputs] @ weights[inputs, PANEL], for one block of inputs."""

    rows: Any
    inputs: Any
    out: Any
    x: Any  # bytes: [rows, BLOCK] of int16, or of int8 where bytes are multiplied
    x_scales: Any  # [rows]
    x_excess: Any  # [rows] of int32: what the row by itself adds to every sum, and must be taken off
    weights: Any  # bytes: the lines
    bits: Any
    scales: Any  # bytes: [PANEL] of fp32
    ahead: Any  # meanwhile, memory is prefetched from here on
    pace: Any  # so many bytes of it for every two inputs


Sums = dict[tuple[int, int], Value]  # a variable for each row and register


def start_sums(b: Builder, rows: int, registers: range, start: Callable[[int], Value]) -> Sums:
    return {(row, i): cgutils.alloca_once_value(b, start(row)) for row in range(rows) for i in registers}


def minus_excess(b: Builder, tile: Tile, row: int) -> Value:
    return splat(b, b.neg(read(b, tile.x_excess, row, I32)), LANES)


def add_line(b: Builder, sums: Sums, weights: list[Value], x: Value) -> None:
    """`x` points to the first row's inputs for this line."""
    kind = weights[0].type
    inputs = functools.cache(lambda row: read_inputs(b, x, row * BLOCK * kind.element.width // 8, kind))
    for (row, i), cell in sums.items():
        b.store(add_products(b, b.load(cell), weights[i], inputs(row)), cell)


def finish_sums(b: Builder, tile: Tile, sums: Sums) -> None:
    """Scales the sums, which are exact, and adds them to the output."""
    scales = [read(b, tile.scales, 4 * LANES * i, SCALES) for i in range(4)]
    x_scales = {row: splat(b, read(b, tile.x_scales, row, F32), LANES) for row, _ in sums}
    for (row, i), cell in sums.items():
        product = b.fmul(b.sitofp(join_sums(b, b.load(cell)), SCALES), b.fmul(scales[i], x_scales[row]))
        place = row * PANEL + i * LANES
        write(b, tile.out, place, b.fadd(read(b, tile.out, place, SCALES), product))


def prefetch_share(b: Builder, ahead: Value, index: Value, pace: Value, most: int) -> None:
    """Prefetches the `index`th run of `pace` bytes, which is at most `most`."""
    for first in range(0, most, CACHE_LINE):
        emit_prefetch(b, offset(b, ahead, b.mul(index, pace)), first)


def emit_tile(b: Builder, tile: Tile, rows: int, bits: int, widened: Value = None) -> None:
    """If the sums for a whole line do not fit in the registers, the block is swept twice, half a line at a time."""
    as_bytes = bits not in PAIR_BITS
    pairs = 2 if as_bytes else 1  # of inputs, in a line
    zero = (SUMS if as_bytes else PAIR_SUMS)(None)
    sweeps = 1 if 4 * rows * zero.type.count // LANES <= MOST_SUMS else 2
    line_bytes = pairs * PANEL * bits // 4
    line_count = b.sdiv(tile.inputs, I64(2 * pairs))
    pace = b.sdiv(b.mul(tile.pace, I64(pairs)), I64(sweeps))
    for sweep in range(sweeps):
        registers = range(4 * sweep // sweeps, 4 * (sweep + 1) // sweeps)
        sums = start_sums(b, rows, registers, lambda row: minus_excess(b, tile, row) if as_bytes else zero)
        ahead = offset(b, tile.ahead, b.mul(line_count, pace), sweep)
        with loop(b, line_count) as index:
            prefetch_share(b, ahead, index, pace, line_bytes // sweeps)
            line = offset(b, tile.weights, index, line_bytes)
            weights = [read(b, line, PANEL * i, BYTES) for i in range(4)] if as_bytes else read_line(b, line, bits)
            for i in registers if widened else ():
                write(b, offset(b, widened, index, WIDE_LINE), PANEL * i, weights[i])
            add_line(b, sums, weights, offset(b, tile.x, index, 4))
        finish_sums(b, tile, sums)


@primitive(types.none)
def multiply(b: Builder, tile: Tile) -> None:
    """A tile of up to TILE_ROWS rows."""
    for bits in cases(b, tile.bits, (8, 12, 16)):
        for rows in cases(b, tile.rows, range(1, TILE_ROWS + 1)):
            emit_tile(b, tile, rows, bits)


@primitive(types.none)
def multiply_and_widen(b: Builder, tile: Tile, widened: Value) -> None:
    """The first of several tiles, of WIDE_ROWS rows. It leaves the lines in `widened` at 16 bits, for the others."""
    for bits in cases(b, tile.bits, PAIR_BITS):
        emit_tile(b, tile, WIDE_ROWS, bits, widened)


# Winograd's inner product (1968) does two multiplications with one, and two additions:
#
#     (x0 + w1) * (x1 + w0) = x0 * w0 + x1 * w1 + x0 * x1 + w0 * w1
#
# The excess x0 * x1 depends on the row alone and w0 * w1 on the output alone, so each is summed once and taken off.
# The sums may wrap around meanwhile, and still end exact. Only some lines are joined so, to keep every pipe busy.


def eight_lines(b: Builder, tile: Tile, index: Value) -> list[Value]:
    return [offset(b, offset(b, tile.weights, index, 8 * WIDE_LINE), line * WIDE_LINE) for line in range(8)]


@primitive(types.int32)
def row_excess(b: Builder, x: Value, count: Value) -> Value:
    """For one block of one row, of `count` int16s."""
    firsts = [2 * line + i for line in WINOGRAD_LINES for i in (0, 1)]
    joined = INTS([-1 if lane in firsts else 0 for lane in range(16)])
    sums = cgutils.alloca_once_value(b, INTS(None))
    with loop(b, b.sdiv(count, I64(16))) as index:
        inputs = b.sext(read(b, offset(b, x, index, 16), 0, ir.VectorType(I16, 16)), INTS)
        next_line = shuffle(b, inputs, ((lane + 2) % 16 for lane in range(16)))
        b.store(b.add(b.load(sums), b.mul(inputs, next_line)), sums)
    return call(b, "llvm.vector.reduce.add.v16i32", I32, b.and_(b.load(sums), joined))


@primitive(types.none)
def sum_weights_excess(b: Builder, tile: Tile, excess: Value) -> None:
    """Fills `excess` with an int32 for each output of a widened block."""
    if not WINOGRAD:  # Numba compiles the call even where it cannot be reached
        return
    sums = start_sums(b, len(WINOGRAD_LINES), range(4), lambda _: SUMS(None))
    with loop(b, b.sdiv(tile.inputs, I64(16))) as index:
        lines = [read_line(b, line, 16) for line in eight_lines(b, tile, index)]
        for (part, i), cell in sums.items():
            first = WINOGRAD_LINES[part]
            b.store(add_products(b, b.load(cell), lines[first][i], lines[first + 1][i]), cell)
    for i in range(4):
        parts = [b.load(sums[part, i]) for part in range(len(WINOGRAD_LINES))]
        write(b, excess, PANEL * i, functools.reduce(b.add, parts))


def add_two_lines(b: Builder, sums: Sums, first: list[Value], second: list[Value], x: Value) -> None:
    inputs = functools.cache(lambda row, line: read_inputs(b, x, 2 * BLOCK * row + 4 * line))
    for (row, i), cell in sums.items():
        left = b.add(inputs(row, 0), second[i])
        right = b.add(inputs(row, 1), first[i])
        b.store(add_products(b, b.load(cell), left, right), cell)


@primitive(types.none)
def multiply_winograd(b: Builder, tile: Tile, excess: Value) -> None:
    """A tile of WIDE_ROWS rows, on a widened block whose `excess` has been summed."""
    if not WINOGRAD:
        return
    sums = start_sums(b, WIDE_ROWS, range(4), lambda row: minus_excess(b, tile, row))
    with loop(b, b.sdiv(tile.inputs, I64(16))) as index:
        prefetch_share(b, tile.ahead, index, b.mul(tile.pace, I64(8)), 2 * WIDE_LINE)
        lines = eight_lines(b, tile, index)
        for line in range(8):
            x = offset(b, offset(b, tile.x, index, 32), 4 * line)
            if line in WINOGRAD_LINES:
                add_two_lines(b, sums, read_line(b, lines[line], 16), read_line(b, lines[line + 1], 16), x)
            elif line - 1 not in WINOGRAD_LINES:
                add_line(b, sums, read_line(b, lines[line], 16), x)
    for (_, i), cell in sums.items():
        b.store(b.sub(b.load(cell), read(b, excess, PANEL * i, SUMS)), cell)
    finish_sums(b, tile, sums)
