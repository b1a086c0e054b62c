"""Causal attention over the paged cache, for prompts and decoding alike."""

import triton.language as tl

from model.backends.cuda.launch import await_inputs, jit

TILE_ROWS = 16  # queries that a program handles: the fewest that a tensor core takes
BLOCK_KEYS = 64
# One setting for every batch and card, because it fixes the order of the sums.
SETTINGS = {"TILE": TILE_ROWS, "BLOCK_KEYS": BLOCK_KEYS, "num_warps": 2, "num_stages": 3}


@jit
def attend(
    out: tl.tensor,  # fp16 [rows, WIDTH]
    queries: tl.tensor,  # fp16 [rows, WIDTH]
    cache: tl.tensor,  # fp16 [entries, 2 * WIDTH], already holding this step's keys and values
    tile_firsts: tl.tensor,  # [tiles]: a tile is a run of rows from one sequence, and this is its first
    tile_heights: tl.tensor,  # [tiles]: its number of rows; 0 for a tile that is not in use
    tile_pages: tl.tensor,  # [tiles, MAX_PAGES]: its sequence's pages
    positions: tl.tensor,  # [rows]
    scale: tl.tensor,  # the scores' scale, times log2(e) because the softmax is taken in base 2
    WIDTH: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
    BLOCK_HEAD: tl.constexpr,  # the power of two that covers HEAD_WIDTH
    MAX_PAGES: tl.constexpr,
    PAGE: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program runs one head for one tile, with a running softmax as in FlashAttention.

    The blocks of keys always start at position 0, and a key that a row may not see adds exactly zero. So a row's
    result is the same in whatever tile it lands.
    """
    tile = tl.program_id(0)
    head = tl.program_id(1)
    first = tl.load(tile_firsts + tile)
    height = tl.load(tile_heights + tile)
    first_position = tl.load(positions + first)
    row = tl.arange(0, TILE)
    lane = tl.arange(0, BLOCK_HEAD)
    column = head * HEAD_WIDTH + lane
    in_head = (lane < HEAD_WIDTH) | (HEAD_WIDTH == BLOCK_HEAD)
    offsets = (first + row)[:, None] * WIDTH + column[None, :]
    await_inputs(PDL)
    if height == 0:
        return

    inside = (row < height)[:, None] & in_head[None, :]
    query = tl.load(queries + offsets, inside, other=0.0)
    top = tl.full((TILE,), -1e30, tl.float32)  # each row's highest score so far
    mass = tl.zeros((TILE,), tl.float32)  # the sum of its weights, where that score weighs 1
    mixed = tl.zeros((TILE, BLOCK_HEAD), tl.float32)  # the sum of its weighted values
    length = first_position + height
    for start in range(0, length, BLOCK_KEYS):
        position = start + tl.arange(0, BLOCK_KEYS)
        page = tl.load(tile_pages + tile * MAX_PAGES + position // PAGE, position < length, other=0)
        entry = (page * PAGE + position % PAGE).to(tl.int64)  # a layer's cache can pass 2**31 numbers
        cached = cache + entry[:, None] * (2 * WIDTH) + column[None, :]
        # Unwritten entries may hold NaN, which a weight of zero would not hide.
        written = (position < length)[:, None] & in_head[None, :]
        keys = tl.load(cached, written, other=0.0)
        values = tl.load(cached + WIDTH, written, other=0.0)

        scores = tl.dot(query, tl.trans(keys)) * scale  # [TILE, BLOCK_KEYS]
        scores = tl.where(position[None, :] <= (first_position + row)[:, None], scores, -1e30)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - new_top[:, None])
        shrink = tl.exp2(top - new_top)
        mass = mass * shrink + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(tl.float16), values, mixed * shrink[:, None])
        top = new_top
    tl.store(out + offsets, mixed / mass[:, None], inside)
