"""The passes over a row of logits that the sampler is made of. Nothing is sorted: a filter keeps what is above a floor.

A token's weight is exp2((logit - top) * scale): its probability, relative to the likeliest token's.
"""

import triton.language as tl

from model.backends.cuda.launch import jit


@jit
def read(row: tl.tensor, block: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """One block of the row's logits, with -inf past the vocabulary's end."""
    ids = block * BLOCK + tl.arange(0, BLOCK)
    return tl.load(row + ids, ids < VOCAB, other=-float("inf"))


@jit
def highest(row: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """The row's highest logit. NaN counts as +inf."""
    tops = tl.full((BLOCK,), -float("inf"), tl.float32)
    for block in range((VOCAB + BLOCK - 1) // BLOCK):
        tops = tl.maximum(tops, read(row, block, VOCAB, BLOCK), propagate_nan=tl.PropagateNan.ALL)
    return tl.max(tl.where(tops == tops, tops, float("inf")))


@jit
def weigh(logits: tl.tensor, floor: tl.tensor, top: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.where(logits > floor, tl.exp2((logits - top) * scale), 0.0)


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
def merit_of(logits: tl.tensor, top: tl.tensor, expected: tl.tensor | None) -> tl.tensor:
    """What a filter ranks tokens by: the logit, or for typical-p its closeness to `top + expected`."""
    return logits if expected is None else -tl.abs(logits - top - expected)


@jit
def floor_keeping(
    row: tl.tensor,
    wanted: tl.tensor,
    guess: tl.tensor | None,  # at the last merit kept. A good one saves passes, and a bad one changes no result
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
    low = tl.full((), -3.4e38, tl.float32)
    high = top if expected is None else tl.zeros((), tl.float32)
    middle = 0.5 * low + 0.5 * high if guess is None else guess
    while low < high:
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
        amount = tl.sum(amounts)
        just_over = tl.min(overs)
        just_under = tl.max(unders)
        floor = tl.where(amount >= wanted, just_under, floor)
        low = tl.where(amount >= wanted, just_over, low)
        high = tl.where(amount > wanted, high, just_under)  # an exact hit crosses the bounds, and ends the search
        middle = 0.5 * low + 0.5 * high
    return floor


@jit
def top_k_bound(
    row: tl.tensor, top_k: tl.tensor, top: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """A level with at least `top_k` logits at or above it, and nearly always exactly that many, from one pass.

    Each place in a block keeps the best two logits that it sees. Those hold the row's best, unless three fall on one
    place, and they can be searched in registers.
    """
    best = tl.full((BLOCK,), -float("inf"), tl.float32)
    second = tl.full((BLOCK,), -float("inf"), tl.float32)
    for block in range((VOCAB + BLOCK - 1) // BLOCK):
        logits = read(row, block, VOCAB, BLOCK)
        second = tl.maximum(second, tl.minimum(best, logits))
        best = tl.maximum(best, logits)

    low = tl.min(tl.where(best > -float("inf"), best, top))
    high = top
    halvings_left = tl.full((), 24, tl.int32)
    while halvings_left > 0:
        middle = 0.5 * low + 0.5 * high
        count = tl.sum((best >= middle).to(tl.int32) + (second >= middle).to(tl.int32))
        low = tl.where(count >= top_k, middle, low)
        high = tl.where(count >= top_k, high, middle)
        halvings_left = tl.where(count == top_k, 0, halvings_left - 1)
    return low


@jit
def top_k_floor(
    row: tl.tensor, top_k: tl.tensor, top: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The highest logit that top-k drops, or -inf."""
    floor = tl.full((), -float("inf"), tl.float32)
    if top_k > 0:
        floor = floor_keeping(row, top_k, top_k_bound(row, top_k, top, VOCAB, BLOCK), top, None, None, VOCAB, BLOCK)
    return floor
