"""The innermost loops of the matrix products, where most of the time goes. They keep a tile of sums in registers.

Here a line (lines.py) is two inputs across a *panel* of outputs, or four inputs where the machine multiplies bytes.
"""

import functools
import itertools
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
from model.backends.cpu.jit import shared
from model.backends.cpu.lines import (
    BYTES,
    LANES,
    PAIR_SUMS,
    PAIRS,
    SUMS,
    add_products,
    join_sums,
    read_inputs,
    read_line,
)
from model.backends.cpu.simd import VEC

PANEL = 4 * LANES  # outputs in a line
BLOCK = 256  # inputs that share a scale
SCALES = ir.VectorType(F32, LANES)
MOST_SUMS = INSTRUCTIONS.registers - 8  # registers that a whole line and its inputs leave free
ONE_SWEEP_ROWS = MOST_SUMS * LANES // (4 * PAIR_SUMS.count)

MULTIPLIES_BYTES = bool(INSTRUCTIONS.dot_bytes)
BYTE_OFFSET = INSTRUCTIONS.byte_offset
# By the weights' bits, the registers of a line that take work to make. A block's first tile leaves them for the others.
UNPACKED = {8: () if MULTIPLIES_BYTES else (0, 1, 2, 3), 12: (3,), 16: ()}
UNPACKED_BYTES = BLOCK // 2 * 4 * PANEL

# Winograd's inner product (1968) does two multiplications with one, and two additions:
#
#     (x0 + w1) * (x1 + w0) = x0 * w0 + x1 * w1 + x0 * x1 + w0 * w1
#
# The excess x0 * x1 depends on the row alone and w0 * w1 on the output alone, so each is summed once and taken off.
# The sums may wrap around meanwhile, and still end exact. Only some lines are joined so, to keep every pipe busy.
WINOGRAD = INSTRUCTIONS.winograd
WINOGRAD_LINES = (0, 3, 6)  # of every eight lines, those that share a multiplication with the next


@shared
def uses_bytes(bits: int) -> bool:
    return MULTIPLIES_BYTES and bits == 8


@shared
def uses_winograd(bits: int) -> bool:
    return WINOGRAD and bits != 8


@shared
def tallest_tile(bits: int) -> int:
    """In rows. Winograd's needs registers for two lines."""
    return 4 if uses_winograd(bits) else 6


@shared
def header_bytes(bits: int) -> int:
    """A block of weights begins with each output's fp32 scale, and then with its int32 excess if that is needed."""
    return (8 if uses_winograd(bits) else 4) * PANEL


@shared
def place_in_line(output: int) -> int:
    """A panel's outputs are dealt to the registers in fours.

    So outputs n, n + 4, n + 8 and n + 12 share a lane, and at 12 bits affect each other's rounding, on every machine.
    """
    return output // 4 % 4 * LANES + output // 16 * 4 + output % 4


@primitive(VEC)
def load_outputs(b: Builder, sums: Value, first: Value) -> Value:
    """Sixteen neighbouring outputs, from a row of a tile's `out`."""
    start = offset(b, sums, b.sdiv(first, I64(4)))
    fours = [read(b, start, place_in_line(output), ir.VectorType(F32, 4)) for output in range(0, 16, 4)]
    return shuffle(b, shuffle(b, fours[0], range(8), fours[1]), range(16), shuffle(b, fours[2], range(8), fours[3]))


@primitive(types.int32)
def winograd_excess(b: Builder, x: Value, count: Value) -> Value:
    """For one block of one row or output, of `count` int16s."""
    firsts = [2 * line + i for line in WINOGRAD_LINES for i in (0, 1)]
    joined = INTS([-1 if lane in firsts else 0 for lane in range(16)])
    sums = cgutils.alloca_once_value(b, INTS(None))
    with loop(b, b.sdiv(count, I64(16))) as index:
        inputs = b.sext(read(b, offset(b, x, index, 16), 0, ir.VectorType(I16, 16)), INTS)
        next_line = shuffle(b, inputs, ((lane + 2) % 16 for lane in range(16)))
        b.store(b.add(b.load(sums), b.mul(inputs, next_line)), sums)
    return call(b, "llvm.vector.reduce.add.v16i32", I32, b.and_(b.load(sums), joined))


class Tile(NamedTuple):
    """out[rows, PANEL] += x[rows, inputs] @ weights[inputs, PANEL], for one block of inputs."""

    rows: Any
    inputs: Any
    out: Any  # its outputs are in the order of a line
    x: Any  # bytes: [rows, BLOCK] of int16, or of int8 where bytes are multiplied
    x_scales: Any  # [rows]
    x_excess: Any  # [rows] of int32: what the row by itself adds to every sum, and must be taken off
    block: Any  # bytes: the header, then the lines
    bits: Any
    is_first: Any  # 1 for the block's first tile, which is of the full height unless it is the only one
    unpacked: Any  # bytes: see UNPACKED
    ahead: Any  # meanwhile, memory is prefetched from here on
    pace: Any  # so many bytes of it for every two inputs


class Form(NamedTuple):
    """What a tile's code is made for."""

    rows: int
    bits: int
    is_first: bool

    @property
    def is_tallest(self) -> bool:
        return self.rows == tallest_tile(self.bits)

    @property
    def line_inputs(self) -> int:
        return 4 if uses_bytes(self.bits) else 2

    @property
    def line_bytes(self) -> int:
        return self.line_inputs * PANEL * self.bits // 8


Sums = dict[tuple[int, int], Value]  # a variable for each row and register


def read_weights(b: Builder, tile: Tile, form: Form, number: Value, registers: range) -> list[Value]:
    """The block's `number`th line, of which only these registers will be used."""
    line = offset(b, offset(b, tile.block, header_bytes(form.bits)), number, form.line_bytes)
    if uses_bytes(form.bits):
        return [read(b, line, PANEL * i, BYTES) for i in range(4)]
    weights = read_line(b, line, form.bits)
    unpacked = offset(b, tile.unpacked, number, PANEL * len(UNPACKED[form.bits]))
    for place, i in enumerate(UNPACKED[form.bits]):
        if not form.is_first:
            weights[i] = read(b, unpacked, PANEL * place, PAIRS)
        elif form.is_tallest and i in registers:
            write(b, unpacked, PANEL * place, weights[i])
    return weights


def add_line(b: Builder, sums: Sums, weights: list[Value], x: Value) -> None:
    """`x` points to the first row's inputs for this line."""
    kind = weights[0].type
    inputs = functools.cache(lambda row: read_inputs(b, x, row * BLOCK * kind.element.width // 8, kind))
    for (row, i), cell in sums.items():
        b.store(add_products(b, b.load(cell), weights[i], inputs(row)), cell)


def add_two_lines(b: Builder, sums: Sums, first: list[Value], second: list[Value], x: Value) -> None:
    """By Winograd's inner product."""
    inputs = functools.cache(lambda row, line: read_inputs(b, x, 2 * BLOCK * row + 4 * line))
    for (row, i), cell in sums.items():
        left = b.add(inputs(row, 0), second[i])
        right = b.add(inputs(row, 1), first[i])
        b.store(add_products(b, b.load(cell), left, right), cell)


def start_sum(b: Builder, tile: Tile, form: Form, winograd: bool, row: int, register: int) -> Value:
    """Minus whatever the loop will add in excess."""
    if not (winograd or uses_bytes(form.bits)):
        return PAIR_SUMS(None)
    start = splat(b, b.neg(read(b, tile.x_excess, row, I32)), LANES)
    return b.sub(start, read(b, tile.block, 4 * PANEL + PANEL * register, SUMS)) if winograd else start


def finish_sums(b: Builder, tile: Tile, sums: Sums) -> None:
    """Scales the sums, which are exact, and adds them to the output."""
    scales = [read(b, tile.block, 4 * LANES * i, SCALES) for i in range(4)]
    x_scales = {row: splat(b, read(b, tile.x_scales, row, F32), LANES) for row, _ in sums}
    for (row, i), cell in sums.items():
        product = b.fmul(b.sitofp(join_sums(b, b.load(cell)), SCALES), b.fmul(scales[i], x_scales[row]))
        place = row * PANEL + i * LANES
        write(b, tile.out, place, b.fadd(read(b, tile.out, place, SCALES), product))


def emit_tile(b: Builder, tile: Tile, form: Form) -> None:
    """If the sums for a whole line do not fit in the registers, the block is swept twice, half a line at a time."""
    winograd = uses_winograd(form.bits) and form.is_tallest
    lines = 8 if winograd else 1  # in a turn of the loop
    sweeps = 1 if 4 * form.rows * (SUMS if uses_bytes(form.bits) else PAIR_SUMS).count // LANES <= MOST_SUMS else 2
    turns = b.sdiv(tile.inputs, I64(lines * form.line_inputs))
    pace = b.sdiv(b.mul(tile.pace, I64(lines * form.line_inputs // 2)), I64(sweeps))
    quickest_pace = lines * form.line_bytes // sweeps // (1 if form.is_first else 2)
    for sweep in range(sweeps):
        registers = range(4 * sweep // sweeps, 4 * (sweep + 1) // sweeps)
        places = itertools.product(range(form.rows), registers)
        sums = {place: cgutils.alloca_once_value(b, start_sum(b, tile, form, winograd, *place)) for place in places}
        ahead = offset(b, tile.ahead, b.mul(turns, pace), sweep)
        with loop(b, turns) as turn:
            for first in range(0, quickest_pace, CACHE_LINE):
                emit_prefetch(b, offset(b, ahead, b.mul(turn, pace)), first)
            for line in range(lines):
                if winograd and line - 1 in WINOGRAD_LINES:
                    continue
                number = b.add(b.mul(turn, I64(lines)), I64(line))
                weights = read_weights(b, tile, form, number, registers)
                x = offset(b, tile.x, number, 4)
                if winograd and line in WINOGRAD_LINES:
                    add_two_lines(b, sums, weights, read_weights(b, tile, form, b.add(number, I64(1)), registers), x)
                else:
                    add_line(b, sums, weights, x)
        finish_sums(b, tile, sums)


@primitive(types.none)
def multiply(b: Builder, tile: Tile) -> None:
    for bits in cases(b, tile.bits, (8, 12, 16)):
        for is_first in cases(b, tile.is_first, (0, 1)) if UNPACKED[bits] else (1,):
            for rows in cases(b, tile.rows, range(1, tallest_tile(bits) + 1)):
                emit_tile(b, tile, Form(rows, bits, bool(is_first)))
