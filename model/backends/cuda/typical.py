"""Typical-p, as a kernel of its own that runs before the sampler, and only in a step that asks for it."""

import triton.language as tl

from model.backends.cuda.launch import jit
from model.backends.cuda.sampler import floor_keeping, highest, masses_above, merit_of, read, scale_for, weigh


@jit
def keep(row: tl.tensor, block: tl.tensor, kept: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Sets the block's other logits to -inf."""
    ids = block * BLOCK + tl.arange(0, BLOCK)
    tl.store(row + ids, -float("inf"), (ids < VOCAB) & ~kept)


@jit
def keep_typical(
    logits: tl.tensor,  # fp32 [picks, STRIDE], changed in place
    temperatures: tl.tensor,  # [draws], like the fields of `Draws` that follow
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    typical_ps: tl.tensor,
    STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Typical-p comes after the other filters. So this applies them all to its row, then turns them off."""
    draw = tl.program_id(0)
    row, temperature, typical_p = logits + draw * STRIDE, tl.load(temperatures + draw), tl.load(typical_ps + draw)
    if (temperature == 0) | (typical_p == 1):
        return
    top_p, min_p, scale = tl.load(top_ps + draw), tl.load(min_ps + draw), scale_for(temperature)
    top = highest(row, VOCAB, BLOCK)
    floor = floor_keeping(row, tl.load(top_ks + draw), top, None, None, VOCAB, BLOCK)
    if top_p < 1:  # the likeliest token weighs 1, and always stays
        nucleus = top_p * tl.sum(masses_above(row, floor, top, scale, VOCAB, BLOCK, BLOCKS))
        floor = tl.maximum(floor, floor_keeping(row, tl.maximum(nucleus, 1.0), top, scale, None, VOCAB, BLOCK))

    masses, moments = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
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
    floor = floor_keeping(row, tl.maximum(typical_p * mass, 1e-30), top, scale, expected, VOCAB, BLOCK)
    for block in range((VOCAB + BLOCK - 1) // BLOCK):
        keep(row, block, merit_of(read(row, block, VOCAB, BLOCK), top, expected) > floor, VOCAB, BLOCK)
    tl.store(top_ks + draw, 0)
    tl.store(top_ps + draw, 1.0)
    tl.store(min_ps + draw, 0.0)
