"""Typical-p. It keeps no run of the highest logits, so unlike the other filters it has to rewrite its row."""

import triton.language as tl

from model.backends.cuda.filters import floor_keeping, masses_above, merit_of, read, weigh
from model.backends.cuda.launch import jit


@jit
def keep(row: tl.tensor, block: tl.tensor, kept: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Sets the block's other logits to -inf."""
    ids = block * BLOCK + tl.arange(0, BLOCK)
    tl.store(row + ids, -float("inf"), (ids < VOCAB) & ~kept)


@jit
def keep_typical(
    row: tl.tensor,  # changed in place
    floor: tl.tensor,  # top-k's
    top: tl.tensor,
    scale: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    typical_p: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Typical-p comes after the other filters, so this applies them all."""
    if top_p < 1:  # the likeliest token weighs 1, and always stays
        nucleus = tl.maximum(top_p * tl.sum(masses_above(row, floor, top, scale, VOCAB, BLOCK, BLOCKS)), 1.0)
        floor = tl.maximum(floor, floor_keeping(row, nucleus, None, top, scale, None, VOCAB, BLOCK))

    masses = tl.zeros((BLOCK,), tl.float32)
    moments = tl.zeros((BLOCK,), tl.float32)
    for block in range((VOCAB + BLOCK - 1) // BLOCK):
        values = read(row, block, VOCAB, BLOCK)
        weights = weigh(values, floor, top, scale)
        kept = (weights > 0) & (weights >= min_p)
        keep(row, block, kept, VOCAB, BLOCK)
        masses += tl.where(kept, weights, 0.0)
        moments += weights * tl.where(kept, values - top, 0.0)
    tl.debug_barrier()  # what follows reads what was just written

    mass = tl.sum(masses)
    expected = tl.sum(moments) / mass
    floor = floor_keeping(row, tl.maximum(typical_p * mass, 1e-30), None, top, scale, expected, VOCAB, BLOCK)
    for block in range((VOCAB + BLOCK - 1) // BLOCK):
        keep(row, block, merit_of(read(row, block, VOCAB, BLOCK), top, expected) > floor, VOCAB, BLOCK)
    tl.debug_barrier()
