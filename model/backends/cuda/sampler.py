"""Exact temperature, top-k, top-p and min-p, with no sort. One program draws from one row of logits.

Each filter keeps the logits above some level. Top-k's level is found by bisection. The other two are never found:
a token is drawn, and while it is one that they drop, another is drawn from those above it. Every kept token is
among those, with its weight unchanged, so the token that is accepted has the filtered distribution.

A token's weight is exp2((logit - top) * scale): its probability, relative to the likeliest token's.
"""

import triton
import triton.language as tl

from model.backends.cuda.launch import OPTIONS, jit


def settings(vocab_size: int) -> dict[str, int]:
    """The same for every batch and card, because they fix the order of the sums."""
    block = 4096
    blocks = max(16, triton.next_power_of_2(triton.cdiv(vocab_size, block)))
    return {"VOCAB": vocab_size, "BLOCK": block, "BLOCKS": blocks, "num_warps": 8, **OPTIONS}


@jit
def read(row: tl.tensor, block: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """One block of the row's logits, with -inf past the vocabulary's end."""
    ids = block * BLOCK + tl.arange(0, BLOCK)
    return tl.load(row + ids, ids < VOCAB, other=-float("inf"))


@jit
def highest(row: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    tops = tl.full((BLOCK,), -float("inf"), tl.float32)
    for block in range((VOCAB + BLOCK - 1) // BLOCK):
        tops = tl.maximum(tops, read(row, block, VOCAB, BLOCK))
    return tl.max(tops)


@jit
def first_id_of(row: tl.tensor, logit: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """The lowest id with this logit. A row of NaN gives a valid id too, since the next step will look it up."""
    firsts = tl.full((BLOCK,), VOCAB - 1, tl.int32)
    for block in range((VOCAB + BLOCK - 1) // BLOCK):
        ids = block * BLOCK + tl.arange(0, BLOCK)
        firsts = tl.where(read(row, block, VOCAB, BLOCK) == logit, tl.minimum(firsts, ids), firsts)
    return tl.min(firsts)


@jit
def scale_for(temperature: tl.tensor) -> tl.tensor:
    return 1.4426950409 / temperature  # log2(e)


@jit
def weigh(logits: tl.tensor, floor: tl.tensor, top: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.where(logits > floor, tl.exp2((logits - top) * scale), 0.0)


@jit
def merit_of(logits: tl.tensor, top: tl.tensor, expected: tl.tensor | None) -> tl.tensor:
    """What a filter ranks tokens by: the logit, or for typical-p its closeness to `top + expected`."""
    return logits if expected is None else -tl.abs(logits - top - expected)


@jit
def floor_keeping(
    row: tl.tensor,
    wanted: tl.tensor,  # 0 keeps all
    top: tl.tensor,
    scale: tl.tensor | None,  # None if `wanted` is a number of tokens, and not a mass
    expected: tl.tensor | None,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Keeps tokens in order of merit until they amount to `wanted`. Returns the highest merit dropped, or -inf.

    The last merit kept lies between `low` and `high`. Each pass adds up the tokens from the middle up, and moves
    one bound past the middle to the nearest merit, so that neither ties nor wide gaps cost further passes.
    """
    floor = tl.full((), -float("inf"), tl.float32)
    low, high = tl.full((), -3.4e38, tl.float32), top if expected is None else tl.zeros((), tl.float32)
    while (wanted > 0) & (low < high):
        middle = 0.5 * low + 0.5 * high
        middle = tl.where((low < middle) & (middle < high), middle, high)  # the bounds may be neighbouring floats
        amounts = tl.zeros((BLOCK,), tl.float32)
        overs = tl.full((BLOCK,), float("inf"), tl.float32)
        unders = tl.full((BLOCK,), -float("inf"), tl.float32)
        for block in range((VOCAB + BLOCK - 1) // BLOCK):
            logits = read(row, block, VOCAB, BLOCK)
            merits = merit_of(logits, top, expected)
            amounts += tl.where(merits >= middle, 1.0 if scale is None else tl.exp2((logits - top) * scale), 0.0)
            overs = tl.where(merits >= middle, tl.minimum(overs, merits), overs)
            unders = tl.where(merits < middle, tl.maximum(unders, merits), unders)
        amount, just_over, just_under = tl.sum(amounts), tl.min(overs), tl.max(unders)
        floor = tl.where(amount >= wanted, just_under, floor)
        low = tl.where(amount >= wanted, just_over, low)
        high = tl.where(amount > wanted, high, just_under)  # an exact hit crosses the bounds, and ends the search
    return floor


@jit
def masses_above(
    row: tl.tensor,
    floor: tl.tensor,
    top: tl.tensor,
    scale: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> tl.tensor:
    """For each block, the total weight of its logits above the floor."""
    masses = tl.zeros((BLOCKS,), tl.float32)
    for block in range((VOCAB + BLOCK - 1) // BLOCK):
        mass = tl.sum(weigh(read(row, block, VOCAB, BLOCK), floor, top, scale))
        masses = tl.where(tl.arange(0, BLOCKS) == block, mass, masses)
    return masses


@jit
def choose(weights: tl.tensor, uniform: tl.tensor) -> tl.tensor:
    """An index, in proportion to the weights. It never lands on a weight of zero, however the sums round."""
    index = tl.arange(0, weights.shape[0])
    last = tl.max(tl.where(weights > 0, index, 0))
    reached = tl.cumsum(weights, 0) > uniform * tl.sum(weights)
    return tl.min(tl.where(reached & (weights > 0), index, last))


@jit
def sample(
    drawn: tl.tensor,  # out: [draws]
    last_drawn: tl.tensor,  # out: [all slots]
    logits: tl.tensor,  # fp32 [picks, STRIDE]
    slots: tl.tensor,  # [draws], like the fields of `Draws` that follow
    keys: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    STRIDE: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,  # a power of two that covers the number of blocks
) -> None:
    """Launched without PDL, because its inputs come from a copy and from whatever edited the logits."""
    draw = tl.program_id(0)
    row, temperature = logits + draw * STRIDE, tl.load(temperatures + draw)
    top = highest(row, VOCAB, BLOCK)
    if temperature == 0:
        token = first_id_of(row, top, VOCAB, BLOCK)
    else:
        key, min_p, scale = tl.load(keys + draw), tl.load(min_ps + draw), scale_for(temperature)
        floor = floor_keeping(row, tl.load(top_ks + draw), top, None, None, VOCAB, BLOCK)
        masses = masses_above(row, floor, top, scale, VOCAB, BLOCK, BLOCKS)
        nucleus = tl.load(top_ps + draw) * tl.sum(masses)  # top-p drops a token with this much mass above it
        token, attempt, dropped = 0, tl.full((), 0, tl.int32), True
        while dropped:
            for_block, for_token, _, _ = tl.rand4x(key, attempt)
            block = choose(masses, for_block)
            token = block * BLOCK + choose(weigh(read(row, block, VOCAB, BLOCK), floor, top, scale), for_token)
            floor = tl.load(row + token)
            masses = masses_above(row, floor, top, scale, VOCAB, BLOCK, BLOCKS)
            dropped = ((tl.sum(masses) >= nucleus) | (tl.exp2((floor - top) * scale) < min_p)) & (floor < top)
            attempt += 1
    tl.store(drawn + draw, token)
    tl.store(last_drawn + tl.load(slots + draw), token)
