"""The innermost loops, where nearly all the time goes. They keep a tile of sums in registers.

x86 multiplies pairs of int16 and adds them into an int32 at twice its fp32 rate, so weights are kept in pairs. A
*line* is one pair of inputs across a *panel* of outputs: four registers of int16, stored at 16, 12 or 8 bits a weight.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils

from model.backends.cpu.simd import (
    F32,
    FLOATS,
    HALVES,
    I8,
    I16,
    I32,
    I64,
    Builder,
    Value,
    call,
    emit_fma,
    emit_prefetch,
    offset,
    primitive,
    read,
    shuffle,
    splat,
    write,
)

_FEATURES = (config.CPU_FEATURES or binding.get_host_cpu_features().flatten()).split(",")
if "+avx512bw" in _FEATURES:
    INSTRUCTIONS, LANES, _MULTIPLY_PAIRS = "AVX-512", 16, "llvm.x86.avx512.pmaddw.d.512"
elif "+avx2" in _FEATURES:
    INSTRUCTIONS, LANES, _MULTIPLY_PAIRS = "AVX2", 8, "llvm.x86.avx2.pmadd.wd"
else:
    INSTRUCTIONS, LANES, _MULTIPLY_PAIRS = "portable", 4, ""

PANEL = 4 * LANES  # outputs in a line
BLOCK = 256  # inputs that share a scale
READ_AHEAD = 2048  # bytes
TILE_ROWS = 6
MOST_SUMS = 24 if LANES == 16 else 8  # registers that a whole line leaves free

PAIRS, SUMS, SCALES = ir.VectorType(I16, 2 * LANES), ir.VectorType(I32, LANES), ir.VectorType(F32, LANES)


def cases(b: Builder, value: Value, options: range) -> Iterator[int]:
    """Emits the loop's body once for each option, each behind a test for it: the body sees a constant."""
    for option in options:
        with b.if_then(b.icmp_signed("==", value, I64(option))):
            yield option


def emit_line(b: Builder, lines: Value, index: Value, bits: int) -> list[Value]:
    """Reads a stored line into its four registers. `quantise.store_line` writes it."""
    line = offset(b, lines, index, PANEL * bits // 4)
    if bits == 8:
        return [b.sext(read(b, line, 2 * LANES * i, ir.VectorType(I8, 2 * LANES)), PAIRS) for i in range(4)]
    stored = [read(b, line, 4 * LANES * i, PAIRS) for i in range(bits // 4)]
    if bits == 16:
        return stored
    # Three registers hold a weight in their top 12 bits. Their low 4 bits make up the fourth.
    high = b.ashr(b.shl(stored[0], PAIRS(12)), PAIRS(4))
    middle = b.shl(b.and_(stored[1], PAIRS(15)), PAIRS(4))
    fourth = b.or_(b.or_(high, middle), b.and_(stored[2], PAIRS(15)))
    return [*(b.ashr(register, PAIRS(4)) for register in stored), fourth]


def emit_multiply_pairs(b: Builder, x: Value, y: Value) -> Value:
    if _MULTIPLY_PAIRS:
        return call(b, _MULTIPLY_PAIRS, SUMS, x, y)
    wide = ir.VectorType(I32, 2 * LANES)
    products = b.mul(b.sext(x, wide), b.sext(y, wide))
    return b.add(*(shuffle(b, products, range(first, 2 * LANES, 2)) for first in (0, 1)))


class Tile(NamedTuple):
    """out[rows, PANEL] += x[rows, 2 * line_count] @ block, each with its scales."""

    line_count: Value
    out: Value
    x: Value
    x_scales: Value
    block: Value  # as stored: a panel of fp32 scales, then the lines


def sweeps_for(rows: int) -> int:
    """If the sums for a whole line would not fit in the registers, the block is swept twice, half a line at a time."""
    return 1 if 4 * rows <= MOST_SUMS else 2


def emit_tile(
    b: Builder, tile: Tile, rows: int, line: Callable[[Value, range], list[Value]], ahead: Value, pace: Value, most: int
) -> None:
    """The int32 sums are exact. Meanwhile it prefetches `pace` bytes a line, at most `most`, from `ahead` on."""
    sweeps = sweeps_for(rows)
    stride = b.sdiv(pace, I64(sweeps))
    for sweep in range(sweeps):
        registers = range(4 * sweep // sweeps, 4 * (sweep + 1) // sweeps)
        sums = {(row, i): cgutils.alloca_once_value(b, SUMS(None)) for row in range(rows) for i in registers}
        due = offset(b, ahead, b.mul(tile.line_count, stride), sweep)
        with cgutils.for_range(b, tile.line_count) as loop:
            for first in range(0, most // sweeps, 64):
                emit_prefetch(b, offset(b, due, b.mul(loop.index, stride)), first)
            weights, pair = line(loop.index, registers), offset(b, tile.x, loop.index, 2)
            for (row, i), cell in sums.items():
                inputs = b.bitcast(splat(b, read(b, pair, row * BLOCK, I32), LANES), PAIRS)
                b.store(b.add(b.load(cell), emit_multiply_pairs(b, weights[i], inputs)), cell)
        for (row, i), cell in sums.items():
            x_scale = splat(b, read(b, tile.x_scales, row, F32), LANES)
            scale, place = b.fmul(read(b, tile.block, 4 * LANES * i, SCALES), x_scale), row * PANEL + i * LANES
            total = emit_fma(b, b.sitofp(b.load(cell), SCALES), scale, read(b, tile.out, place, SCALES))
            write(b, tile.out, place, total)


@primitive(types.none)
def multiply_stored(
    b: Builder, rows: Value, bits: Value, count: Value, out: Value, x: Value, x_scales: Value, block: Value
) -> None:
    """A block's only tile, of up to TILE_ROWS rows."""
    tile, lines = Tile(count, out, x, x_scales, block), offset(b, block, 4 * PANEL)
    for known_bits in cases(b, bits, range(8, 17, 4)):
        size = PANEL * known_bits // 4

        def line(index: Value, _: range, bits: int = known_bits) -> list[Value]:
            return emit_line(b, lines, index, bits)

        for known_rows in cases(b, rows, range(1, TILE_ROWS + 1)):
            # The first of two sweeps already needs the whole block, so those prefetch the next one.
            ahead = offset(b, offset(b, lines, READ_AHEAD), count, size * (sweeps_for(known_rows) - 1))
            emit_tile(b, tile, known_rows, line, ahead, I64(size), size)


@primitive(types.none)
def multiply_and_widen(
    b: Builder,
    bits: Value,
    count: Value,
    out: Value,
    x: Value,
    x_scales: Value,
    block: Value,
    wide: Value,
    ahead: Value,
    pace: Value,
) -> None:
    """The first of several tiles, of TILE_ROWS rows. It leaves the lines in `wide` at 16 bits, for the others."""
    for known_bits in cases(b, bits, range(8, 17, 4)):

        def line(index: Value, registers: range, bits: int = known_bits) -> list[Value]:
            weights = emit_line(b, offset(b, block, 4 * PANEL), index, bits)
            for i in registers:
                write(b, offset(b, wide, index, 4 * PANEL), 4 * LANES * i, weights[i])
            return weights

        emit_tile(b, Tile(count, out, x, x_scales, block), TILE_ROWS, line, ahead, pace, 2 * PANEL)


@primitive(types.none)
def multiply_widened(
    b: Builder,
    rows: Value,
    count: Value,
    out: Value,
    x: Value,
    x_scales: Value,
    block: Value,
    wide: Value,
    ahead: Value,
    pace: Value,
) -> None:
    """Each further tile, of up to TILE_ROWS rows."""
    tile = Tile(count, out, x, x_scales, block)
    for known_rows in cases(b, rows, range(1, TILE_ROWS + 1)):
        emit_tile(b, tile, known_rows, lambda index, _: emit_line(b, wide, index, 16), ahead, pace, 2 * PANEL)


@primitive(types.none)
def multiply_halves(
    b: Builder,
    rows: Value,
    count: Value,
    out: Value,
    out_stride: Value,
    x: Value,
    x_stride: Value,
    block: Value,
    ahead: Value,
) -> None:
    """For attention: out[rows, 16] += x[rows, count] @ block[count, 16], of fp16. Prefetches the block at `ahead`."""
    for known_rows in cases(b, rows, range(1, TILE_ROWS + 1)):
        outs = [offset(b, out, out_stride, row) for row in range(known_rows)]
        xs = [offset(b, x, x_stride, row) for row in range(known_rows)]
        sums = [cgutils.alloca_once_value(b, read(b, row, 0, FLOATS)) for row in outs]
        with cgutils.for_range(b, count) as loop:
            emit_prefetch(b, offset(b, ahead, loop.index, 16), 0)
            values = b.fpext(read(b, offset(b, block, loop.index, 16), 0, HALVES), FLOATS)
            for row, cell in zip(xs, sums, strict=True):
                b.store(emit_fma(b, splat(b, read(b, row, loop.index, F32)), values, b.load(cell)), cell)
        for row, cell in zip(outs, sums, strict=True):
            write(b, row, 0, b.load(cell))
