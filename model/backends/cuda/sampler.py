"""Exact temperature, top-k, top-p, min-p and typical-p, with no sort. One program draws from one row of logits.

Each filter but the last keeps the logits above some level. Top-k's level is searched for. Top-p's and min-p's are never
found: a token is drawn, and while it is one that they drop, another is drawn from those above it. Every kept token is
among those, with its weight unchanged, so the token that is accepted has the filtered distribution.
"""

import triton
import triton.language as tl

from model.backends.cuda.filters import highest, masses_above, read, top_k_floor, weigh
from model.backends.cuda.launch import await_inputs, jit
from model.backends.cuda.typical import keep_typical


def settings(vocab_size: int) -> dict[str, int]:
    """The same for every batch and card, because they fix the order of the sums."""
    block = 4096
    blocks = max(16, triton.next_power_of_2(triton.cdiv(vocab_size, block)))
    return {"VOCAB": vocab_size, "BLOCK": block, "BLOCKS": blocks, "num_warps": 8}


@jit
def first_id_of(row: tl.tensor, logit: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """The lowest id with this logit."""
    firsts = tl.full((BLOCK,), VOCAB - 1, tl.int32)
    for block in range((VOCAB + BLOCK - 1) // BLOCK):
        ids = block * BLOCK + tl.arange(0, BLOCK)
        firsts = tl.where(read(row, block, VOCAB, BLOCK) == logit, tl.minimum(firsts, ids), firsts)
    return tl.min(firsts)


@jit
def choose(weights: tl.tensor, uniform: tl.tensor) -> tl.tensor:
    """An index, in proportion to the weights. It never lands on a weight of zero, however the sums round."""
    index = tl.arange(0, weights.shape[0])
    last = tl.max(tl.where(weights > 0, index, 0))
    reached = tl.cumsum(weights, 0) > uniform * tl.sum(weights)
    return tl.min(tl.where(reached & (weights > 0), index, last))


@jit
def draw_above(
    row: tl.tensor,
    floor: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    key: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tensor:
    """A token from those above the floor that top-p and min-p keep."""
    masses = masses_above(row, floor, top, scale, VOCAB, BLOCK, BLOCKS)
    nucleus = top_p * tl.sum(masses)  # top-p drops a token with this much mass above it
    token = 0
    attempt = tl.full((), 0, tl.int32)
    dropped = True
    while dropped:
        for_block, for_token, _, _ = tl.rand4x(key, attempt)
        block = choose(masses, for_block)
        token = block * BLOCK + choose(weigh(read(row, block, VOCAB, BLOCK), floor, top, scale), for_token)
        floor = tl.load(row + token)
        masses = masses_above(row, floor, top, scale, VOCAB, BLOCK, BLOCKS)
        dropped = ((tl.sum(masses) >= nucleus) | (tl.exp2((floor - top) * scale) < min_p)) & (floor < top)
        attempt += 1
    return token


@jit
def sample(
    drawn: tl.tensor,  # out: [draws]
    last_drawn: tl.tensor,  # out: [all slots]
    logits: tl.tensor,  # fp32 [picks, STRIDE]
    draw_count: tl.tensor,  # [1]
    picks: tl.tensor,  # [picks]: the row that each one is
    slots: tl.tensor,  # [rows]
    keys: tl.tensor,  # [draws], like the fields of `Draws` that follow
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    typical_ps: tl.tensor,
    NOT_FINITE: tl.constexpr,
    STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,  # a power of two that covers the number of blocks
    PDL: tl.constexpr,
) -> None:
    draw = tl.program_id(0)
    count = tl.load(draw_count)
    slot = tl.load(slots + tl.load(picks + draw))
    key = tl.load(keys + draw)
    temperature = tl.load(temperatures + draw)
    top_k = tl.load(top_ks + draw)
    top_p = tl.load(top_ps + draw)
    min_p = tl.load(min_ps + draw)
    typical_p = tl.load(typical_ps + draw)
    await_inputs(PDL)
    if draw >= count:
        return

    row = logits + draw * STRIDE
    top = highest(row, VOCAB, BLOCK)
    if tl.abs(top) == float("inf"):
        token = tl.full((), NOT_FINITE, tl.int32)
    elif temperature == 0:
        token = first_id_of(row, top, VOCAB, BLOCK)
    else:
        scale = 1.4426950409 / temperature  # log2(e)
        floor = top_k_floor(row, top_k, top, VOCAB, BLOCK)
        if typical_p < 1:
            keep_typical(row, floor, top, scale, top_p, min_p, typical_p, VOCAB, BLOCK, BLOCKS)
            top = highest(row, VOCAB, BLOCK)
            top_p = 1.0
            min_p = 0.0
        token = draw_above(row, floor, top, scale, top_p, min_p, key, VOCAB, BLOCK, BLOCKS)
    tl.store(drawn + draw, token)
    tl.store(last_drawn + slot, tl.maximum(token, 0))  # the next step looks it up unchecked
