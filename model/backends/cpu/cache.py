"""The key/value cache: how a token gets into it, and the tile that multiplies by what is there.

Each token's key and value, in each head, is rotated (rounding.py) and rounded with a scale of its own. A page holds a
head's as 16 x 16 *blocks*. Keys are [dimension, token] and values are [token, dimension], so one tile serves both of
attention's products. A block is two lines (lines.py), each of eight inputs by sixteen outputs.
"""

from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils

from model.backends.cpu.emit import (
    I16,
    I64,
    Builder,
    Value,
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
from model.backends.cpu.formats import CACHE_LINE, SCALES_BYTES, CacheLayout
from model.backends.cpu.jit import kernel
from model.backends.cpu.lines import LANES, PAIR_SUMS, SUMS, add_products, join_sums, read_inputs, read_line, write_line
from model.backends.cpu.rounding import limits, rotate_and_scale
from model.backends.cpu.simd import as_floats, at, emit_round, load
from model.backends.cpu.state import Batch, Buffers
from model.backends.step import PAGE

QUERY_ROWS = 16 if LANES == 16 else 8  # in the highest tile
DECODING_ROWS = 4  # in the tile for a token and its guesses
TILE_HEIGHTS = (1, DECODING_ROWS, QUERY_ROWS)


@kernel
def keys_start(layout: CacheLayout, layer: int, head: int) -> int:
    """Where in a page a head's scales are, and after them its keys."""
    return layer * layout.layer_bytes + head * layout.key_bytes


@kernel
def values_start(layout: CacheLayout, layer: int, head: int) -> int:
    return keys_start(layout, layer, layout.heads) + head * layout.value_bytes


@kernel
def block_bytes(bits: int) -> int:
    return 16 * 16 * bits // 8


def round_for_line(b: Builder, x: Value, bits: int) -> Value:
    rounded = emit_round(b, x, I16)
    return b.shl(rounded, rounded.type(4)) if bits == 12 else rounded


@primitive(types.none)
def store_key(b: Builder, block: Value, token: Value, x: Value, bits: Value) -> None:
    """Rounds sixteen dimensions of a key into the token's lane of a block."""
    for known_bits in cases(b, bits, (8, 12, 16)):
        rounded = round_for_line(b, x, known_bits)
        pairs = [shuffle(b, rounded, (first, first + 1)) for first in range(0, 16, 2)]
        lane = offset(b, block, token, 2 if known_bits == 8 else 4)
        for line in range(2):
            write_line(b, offset(b, lane, line * 16 * known_bits), pairs[4 * line : 4 * line + 4], known_bits, 16)


@primitive(types.none)
def store_value(b: Builder, block: Value, token: Value, x: Value, bits: Value) -> None:
    """Rounds sixteen dimensions of a value into the token's half of each pair, in one register of a block."""
    place = splat(b, b.trunc(b.and_(token, I64(7)), I16), 32)
    for known_bits in cases(b, bits, (8, 12)):
        doubled = shuffle(b, round_for_line(b, x, known_bits), (i // 2 for i in range(32)))
        line = offset(b, block, b.ashr(token, I64(3)), 16 * known_bits)
        registers = read_line(b, line, known_bits, stride=16, lanes=16)
        for i, register in enumerate(registers):
            tokens = register.type([2 * i, 2 * i + 1] * 16)
            registers[i] = b.select(b.icmp_signed("==", tokens, place), doubled, register)
        write_line(b, line, registers, known_bits, stride=16)


@kernel
def store_head(buffers: Buffers, batch: Batch, layer: int, head: int) -> None:
    """Caches every row's key and value for one head. They follow the queries in the activations."""
    layout = buffers.layout
    width = layout.head_width
    for row in range(len(batch.positions)):
        index, token = divmod(batch.positions[row], PAGE)
        page = at(buffers.cache, batch.page_table[batch.slots[row], index] * layout.page_bytes)
        scales = at(page, keys_start(layout, layer, head))
        values = at(page, values_start(layout, layer, head))
        key = at(buffers.activations, row * buffers.activations.shape[1] + (layout.heads + head) * width)
        value = at(key, layout.heads * width)
        key_scale = rotate_and_scale(key, width, limits(layout.key_bits))
        value_scale = rotate_and_scale(value, width, limits(layout.value_bits))
        as_floats(scales)[token] = key_scale
        as_floats(scales)[PAGE + token] = value_scale
        for i in range(width // 16):
            block = at(scales, SCALES_BYTES + i * block_bytes(layout.key_bits))
            store_key(block, token, load(key, 16 * i) * (1 / key_scale), layout.key_bits)
            block = at(values, i * block_bytes(layout.value_bits))
            store_value(block, token, load(value, 16 * i) * (1 / value_scale), layout.value_bits)


class CacheTile(NamedTuple):
    """out[rows, 16] += x[rows, 16 * count] @ blocks[16 * count, 16], in exact integers."""

    rows: Any  # one of TILE_HEIGHTS
    count: Any
    out: Any  # floats' memory that holds int32s
    x: Any  # likewise [count, rows, 16], where each sixteen floats begin with sixteen int16s
    x_stride: Any  # floats from one block's inputs to the next one's
    blocks: Any  # bytes
    bits: Any
    ahead: Any  # meanwhile, as many blocks are prefetched from here


def emit_cache_tile(b: Builder, tile: CacheTile, rows: int, bits: int, lane: Value) -> None:
    """The tile's outputs from `lane` on, as many as a register holds."""
    sums = [cgutils.alloca_once_value(b, PAIR_SUMS(None)) for _ in range(rows)]
    line_bytes = 16 * bits
    with loop(b, tile.count) as index:
        for first in range(0, 2 * line_bytes, CACHE_LINE):
            emit_prefetch(b, offset(b, tile.ahead, index, 2 * line_bytes), first)
        block = offset(b, offset(b, tile.blocks, index, 2 * line_bytes), lane, 2 if bits == 8 else 4)
        x = offset(b, tile.x, b.mul(index, tile.x_stride))
        for line in range(2):
            for i, register in enumerate(read_line(b, offset(b, block, line * line_bytes), bits, 16)):
                if bits == 12:
                    register = b.ashr(register, register.type(4))
                for row, cell in enumerate(sums):
                    b.store(add_products(b, b.load(cell), register, read_inputs(b, x, 16 * row + 4 * line + i)), cell)
    out = offset(b, tile.out, lane)
    for row, cell in enumerate(sums):
        write(b, out, 16 * row, b.add(read(b, out, 16 * row, SUMS), join_sums(b, b.load(cell))))


@primitive(types.none)
def multiply_cached(b: Builder, tile: CacheTile) -> None:
    for bits in cases(b, tile.bits, (8, 12, 16)):
        for rows in cases(b, tile.rows, TILE_HEIGHTS):
            with loop(b, I64(16 // LANES)) as part:
                emit_cache_tile(b, tile, rows, bits, b.mul(part, I64(LANES)))
