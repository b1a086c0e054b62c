"""Causal attention over the paged cache.

A page holds 16 tokens: for each layer, every head's keys and then every head's values, as 16 x 16 blocks of fp16.
Keys are [dimension, token] and values are [token, dimension], so one tile routine serves both products.
"""

import numpy as np

from model.backends.cpu.simd import (
    LOG2_E,
    Pointer,
    Vec,
    at,
    exp2,
    full,
    kernel,
    load,
    maximum,
    store,
    store_half,
    store_half_column,
    total,
)
from model.backends.cpu.state import Batch, Memory, Phase, Rows
from model.backends.cpu.tiles import TILE_ROWS, multiply_halves
from model.backends.step import PAGE


def page_size(layers: int, heads: int, head_width: int) -> int:
    """In fp16 values. An odd number of 4 KB: otherwise one head's pages would all compete for the same cache sets."""
    return (-(-layers * heads * 2 * PAGE * head_width // 2048) | 1) * 2048


@kernel
def layer_start(memory: Memory, layer: int) -> int:
    return layer * 2 * memory.heads * memory.head_width * PAGE


@kernel
def store_key_or_value(memory: Memory, batch: Batch, layer: int, row: int, column: int, y: Vec) -> None:
    """`column` counts through every head's keys, then every head's values."""
    position = batch.positions[row]
    page = at(memory.cache, batch.page_table[batch.slots[row], position // PAGE] * memory.cache.shape[1])
    block = at(page, layer_start(memory, layer) + column * PAGE)
    if column < memory.heads * memory.head_width:
        store_half_column(block, position % PAGE, y)
    else:
        store_half(block, position % PAGE * 16, y)


@kernel
def exponentiate(scores: Pointer, length: int, scale: float) -> float:
    """Turns scores into unnormalised probabilities, with zeros after `length`. Returns their sum."""
    store(scores, length, -np.inf)
    top, mass = maximum(scores, length), full(0.0)
    for t in range(0, length, 16):
        weights = exp2((load(scores, t) - top) * (scale * LOG2_E))
        store(scores, t, weights)
        mass = mass + weights
    store(scores, length, 0.0)
    summed: float = total(mass)
    return summed


@kernel
def attend(memory: Memory, batch: Batch, phase: Phase, rows: Rows, task: int, scratch: Pointer) -> None:
    """Replaces a tile's queries by their results, for one head or a few neighbouring ones.

    A row's sums run over the same terms in the same order in any tile; later rows' tokens only add zeros.
    """
    tile, first_head = divmod(task, memory.heads)
    first, height, width = rows.tile_firsts[tile], rows.tile_counts[tile], memory.head_width
    # Decoding waits for memory, which is quicker in long runs. So the lower the tile, the more heads a task takes.
    if first_head % (TILE_ROWS // height):
        return
    heads = min(TILE_ROWS // height, memory.heads - first_head)
    length = batch.positions[first] + height  # the tokens that the last row sees
    pages, page_stride = batch.page_table[batch.slots[first]], memory.cache.shape[1]
    keys = at(memory.cache, layer_start(memory, phase.layer) + first_head * width * PAGE)
    values = at(keys, memory.heads * width * PAGE)
    query_stride, stride = memory.activations.shape[1], (length // 16 + 2) * 16
    queries = at(memory.activations, first * query_stride + first_head * width)
    # masses [heads * height], mixed [height, heads * width], scores [heads * height, stride]
    masses, mixed, scores = scratch, at(scratch, 16), at(scratch, 16 + TILE_ROWS * width)

    for t in range(0, length, PAGE):
        page = at(keys, pages[t // PAGE] * page_stride)
        following = at(values, pages[0] * page_stride)
        if t + PAGE < length:
            following = at(keys, pages[t // PAGE + 1] * page_stride)
        for row in range(heads * height):
            store(scores, row * stride + t, 0.0)
        for head in range(heads):
            d, out = head * width, at(scores, head * height * stride + t)
            block, ahead = at(page, d * PAGE), at(following, d * PAGE)
            multiply_halves(height, width, out, stride, at(queries, d), query_stride, block, ahead)
    for row in range(heads * height):
        masses[row] = exponentiate(at(scores, row * stride), length - height + row % height + 1, phase.constant)
    for d in range(0, height * heads * width, 16):
        store(mixed, d, 0.0)
    for t in range(0, length, PAGE):
        count = min(PAGE, length - t)  # the rest of the last page may hold anything, NaN included
        page = at(values, pages[t // PAGE] * page_stride)
        following = at(values, pages[min(t + PAGE, length - 1) // PAGE] * page_stride)
        for head in range(heads):
            weights = at(scores, head * height * stride + t)
            for d in range(head * width, (head + 1) * width, 16):
                block, ahead = at(page, d * PAGE), at(following, d * PAGE)
                multiply_halves(height, count, at(mixed, d), heads * width, weights, stride, block, ahead)
    for row in range(height):
        for d in range(0, heads * width, 16):
            result = load(mixed, row * heads * width + d) / masses[d // width * height + row]
            store(queries, row * query_stride + d, result)
