"""Causal attention over the paged cache, in integers: queries and probabilities are rounded to int16.

A task takes up to QUERY_ROWS rows of one sequence, which share the reading of its keys and values.
"""

from typing import Any, NamedTuple

import numpy as np

from model.backends.cpu.cache import (
    DECODING_ROWS,
    QUERY_ROWS,
    CacheTile,
    block_bytes,
    keys_start,
    multiply_cached,
    values_start,
)
from model.backends.cpu.formats import CACHE_LINE, SCALES_BYTES, CacheLayout
from model.backends.cpu.jit import inlined, kernel
from model.backends.cpu.rounding import hadamard_size, limits, rotate, rotate_and_scale
from model.backends.cpu.simd import (
    LOG2_E,
    Pointer,
    at,
    exp2,
    full,
    keep_first,
    larger,
    largest,
    load,
    load_int32,
    prefetch,
    store,
    store_int16,
    total,
)
from model.backends.cpu.state import Batch, Buffers, Phase, Rows
from model.backends.step import PAGE, pages_for

# Decoding waits for memory, which is quicker in long runs. So a task with few rows takes this many neighbouring heads.
DECODING_HEADS = 6
# The scratch space has a column for each of a task's queries: one row in one head. The count is odd, so that a
# column's vectors do not compete for the same cache sets.
COLUMNS = max(QUERY_ROWS, DECODING_HEADS * DECODING_ROWS) | 1
STRIDE = 16 * COLUMNS


class Scratch(NamedTuple):
    """A thread's scratch space. Each part but the first is [vectors, COLUMNS, 16]."""

    factors: Any  # [COLUMNS]: what each query's integer sums are to be multiplied by
    queries: Any  # a vector for every sixteen dimensions
    mixed: Any  # likewise: the weighted sums of the values
    scores: Any  # a vector for every page; they become the probabilities


def scratch_floats(head_width: int, context: int) -> int:
    return STRIDE * (1 + 2 * head_width // 16 + pages_for(context))


@kernel
def divide_scratch(floats: Pointer, head_width: int) -> Scratch:
    size = STRIDE * head_width // 16
    return Scratch(floats, at(floats, STRIDE), at(floats, STRIDE + size), at(floats, STRIDE + 2 * size))


class HeadPages(NamedTuple):
    """The keys or the values of a task's first head, in each of its sequence's pages."""

    start: Any  # where they are in the cache's first page
    table: Any
    page_bytes: Any
    count: Any


@kernel
def page_at(pages: HeadPages, index: int) -> Pointer:
    return at(pages.start, pages.table[index] * pages.page_bytes)


@kernel
def softmax(scores: Pointer, factor: float, length: int, scales: HeadPages, value_limit: int) -> float:
    """Turns a query's integer scores into int16 probabilities, times the values' scales. Returns their own scale.

    Tokens from `length` on get zero, whatever their scales hold, NaN included.
    """
    peak = full(-np.inf)
    for page in range(scales.count):
        score = load_int32(scores, page * STRIDE) * load(page_at(scales, page), 0) * factor
        score = keep_first(score, length - page * PAGE, -np.inf)
        store(scores, page * STRIDE, score)
        peak = larger(peak, score)
    top = largest(peak)
    mass = full(0.0)
    summed = full(0.0)
    peak = full(0.0)
    for page in range(scales.count):
        probability = exp2(load(scores, page * STRIDE) - top)
        weight = keep_first(probability * load(page_at(scales, page), 4 * PAGE), length - page * PAGE, 0.0)
        store(scores, page * STRIDE, weight)
        mass = mass + probability
        summed = summed + weight
        peak = larger(peak, weight)
    # Rounding at most doubles a weight, so the sum of their products with the values stays inside an int32.
    scale = max(largest(peak) / 32767, total(summed) * (value_limit + 1) / 2**30) + 0 * total(summed)
    for page in range(scales.count):
        store_int16(scores, page * STRIDE, load(scores, page * STRIDE) * (1 / scale))
    result: float = scale / total(mass)
    return result


class Task(NamedTuple):
    """Some rows of one sequence, in one head or a few neighbouring ones."""

    heads: Any
    rows: Any
    tile_height: Any  # columns of scratch space for each head; those past `rows` are computed but not used
    length: Any  # the tokens that the first row sees
    activations: Any  # the first row's query in the first head
    row_stride: Any
    keys: HeadPages
    values: HeadPages


@kernel
def round_queries(task: Task, scratch: Scratch, width: int, attention_scale: float) -> None:
    for head in range(task.heads):
        for row in range(task.rows):
            column = head * task.tile_height + row
            query = at(task.activations, row * task.row_stride + head * width)
            scale = rotate_and_scale(query, width, limits(16))
            scratch.factors[column] = scale * attention_scale * LOG2_E / hadamard_size(width)
            for i in range(width // 16):
                store_int16(scratch.queries, i * STRIDE + 16 * column, load(query, 16 * i) * (1 / scale))


@inlined
def multiply_keys(task: Task, scratch: Scratch, layout: CacheLayout) -> None:
    for page in range(task.keys.count):
        current = page_at(task.keys, page)
        following = page_at(task.keys, page + 1) if page + 1 < task.keys.count else page_at(task.values, 0)
        for column in range(task.heads * task.tile_height):
            store(scratch.scores, page * STRIDE + 16 * column, 0.0)
        for head in range(task.heads):
            place = head * layout.key_bytes
            prefetch(following, place)  # the scales
            prefetch(following, place + CACHE_LINE)
            tile = CacheTile(
                rows=task.tile_height,
                count=layout.head_width // 16,
                out=at(scratch.scores, page * STRIDE + 16 * head * task.tile_height),
                x=at(scratch.queries, 16 * head * task.tile_height),
                x_stride=STRIDE,
                blocks=at(current, place + SCALES_BYTES),
                bits=layout.key_bits,
                ahead=at(following, place + SCALES_BYTES),
            )
            multiply_cached(tile)


@inlined
def multiply_values(task: Task, scratch: Scratch, layout: CacheLayout) -> None:
    vectors = layout.head_width // 16
    for i in range(vectors * COLUMNS):
        store(scratch.mixed, 16 * i, 0.0)
    for page in range(task.values.count):
        current = page_at(task.values, page)
        following = page_at(task.values, min(page + 1, task.values.count - 1))
        for head in range(task.heads):
            for i in range(vectors):
                place = (head * vectors + i) * block_bytes(layout.value_bits)
                tile = CacheTile(
                    rows=task.tile_height,
                    count=1,
                    out=at(scratch.mixed, i * STRIDE + 16 * head * task.tile_height),
                    x=at(scratch.scores, page * STRIDE + 16 * head * task.tile_height),
                    x_stride=STRIDE,
                    blocks=at(current, place),
                    bits=layout.value_bits,
                    ahead=at(following, place),
                )
                multiply_cached(tile)


@kernel
def store_results(task: Task, scratch: Scratch, width: int) -> None:
    for head in range(task.heads):
        for row in range(task.rows):
            column = head * task.tile_height + row
            result = at(task.activations, row * task.row_stride + head * width)
            factor = scratch.factors[column] / hadamard_size(width)
            for i in range(width // 16):
                store(result, 16 * i, load_int32(scratch.mixed, i * STRIDE + 16 * column) * factor)
            rotate(result, width)  # back from the values' rotation


@kernel
def compute(task: Task, layout: CacheLayout, attention_scale: float, floats: Pointer) -> None:
    scratch = divide_scratch(floats, layout.head_width)
    round_queries(task, scratch, layout.head_width, attention_scale)
    multiply_keys(task, scratch, layout)
    limit = limits(layout.value_bits).peak
    for head in range(task.heads):
        scales = HeadPages(at(task.keys.start, head * layout.key_bytes), *task.keys[1:])
        for row in range(task.rows):
            column = head * task.tile_height + row
            scores = at(scratch.scores, 16 * column)
            scratch.factors[column] = softmax(scores, scratch.factors[column], task.length + row, scales, limit)
    multiply_values(task, scratch, layout)
    store_results(task, scratch, layout.head_width)


@inlined
def attend(buffers: Buffers, batch: Batch, phase: Phase, rows: Rows, number: int, floats: Pointer) -> None:
    """Replaces a tile's queries by their results. `number` counts through every tile's heads.

    A row's sums have the same terms in any tile: later rows' tokens only add zeros.
    """
    layout = buffers.layout
    tile, first_head = divmod(number, layout.heads)
    first_row = rows.tile_firsts[tile]
    height = rows.tile_counts[tile]
    heads = DECODING_HEADS if height <= DECODING_ROWS else 1
    if first_head % heads:
        return
    position = batch.positions[first_row]
    page_count = -(-(position + height) // PAGE)
    table = at(batch.page_table, batch.slots[first_row] * batch.page_table.shape[1])
    keys = at(buffers.cache, keys_start(layout, phase.layer, first_head))
    values = at(buffers.cache, values_start(layout, phase.layer, first_head))
    row_stride = buffers.activations.shape[1]
    task = Task(
        heads=min(heads, layout.heads - first_head),
        rows=height,
        tile_height=1 if height == 1 else DECODING_ROWS if height <= DECODING_ROWS else QUERY_ROWS,
        length=position + 1,
        activations=at(buffers.activations, first_row * row_stride + first_head * layout.head_width),
        row_stride=row_stride,
        keys=HeadPages(keys, table, layout.page_bytes, page_count),
        values=HeadPages(values, table, layout.page_bytes, page_count),
    )
    compute(task, layout, phase.constant, floats)
