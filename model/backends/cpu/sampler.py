"""Exact sampling with no sort. Every filter comes down to a pivot: only tokens above it can be drawn.

Three arrays a row: each token's *score*, which the pivot is compared with (its logit, except for typical-p); its
*weight*, the unnormalised probability; and the *masses*, a sum of weights for each group of tokens.
"""

import numpy as np

from model.backends.cpu.jit import kernel
from model.backends.cpu.simd import (
    LOG2_E,
    Pointer,
    at,
    exp2,
    full,
    larger,
    largest,
    load,
    smaller,
    store,
    total,
    where_above,
)
from model.backends.cpu.state import DrawSettings
from model.backends.step import NOT_FINITE

GROUP = 256


def scratch_floats(size: int) -> int:
    """For a row's weights, and then its masses."""
    return size + -(-size // GROUP)


@kernel
def maximum(logits: Pointer, size: int) -> float:
    """The largest logit, or NaN if any is NaN or +inf."""
    peak = load(logits, 0)
    zeros = full(0.0)
    for i in range(0, size, 16):
        peak = larger(peak, load(logits, i))
        zeros = zeros + larger(0.0, load(logits, i)) * 0.0
    top: float = largest(peak) + total(zeros)
    return top


@kernel
def log_softmax(logits: Pointer, size: int, out: Pointer) -> None:
    top = maximum(logits, size)
    mass = full(0.0)
    for i in range(0, size, 16):
        mass = mass + exp2((load(logits, i) - top) * LOG2_E)
    log_mass = np.log(total(mass))
    for i in range(0, size, 16):
        store(out, i, load(logits, i) - top - log_mass)


@kernel
def uniform(key: int, attempt: int) -> float:
    """A number in [0, 1): the `attempt`th output of SplitMix64 started at `key`."""
    bits = np.uint64(key) + np.uint64(attempt + 1) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return float((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) / 2.0**53


@kernel
def count_above(scores: Pointer, size: int, pivot: float) -> float:
    counts = full(0.0)
    for i in range(0, size, 16):
        counts = counts + where_above(load(scores, i), pivot, 1.0)
    return float(total(counts))


@kernel
def mass_above(scores: Pointer, weights: Pointer, size: int, pivot: float, masses: Pointer) -> float:
    """The weight of all the tokens above the pivot. Leaves each group's share in `masses`."""
    mass = 0.0
    for first in range(0, size, GROUP):
        sums = full(0.0)
        for i in range(first, min(first + GROUP, size), 16):
            sums = sums + where_above(load(scores, i), pivot, load(weights, i))
        masses[first // GROUP] = total(sums)
        mass += masses[first // GROUP]
    return mass


@kernel
def find_pivot(
    logits: Pointer, weights: Pointer, size: int, top: float, masses: Pointer, wanted: float, by_mass: bool
) -> float:
    """The highest pivot, as far as tokens tell pivots apart, that leaves the wanted count or mass above it."""
    gap = 8.0
    low = np.float32(-np.inf)
    high = np.float32(top)
    while True:  # strides down from the top until enough is above, then bisects
        middle = np.float32(top - gap) if low == -np.inf else np.float32(low / 2 + high / 2)
        gap *= 8
        if not low < middle < high:
            return float(low)
        pivot = float(middle)
        amount = mass_above(logits, weights, size, pivot, masses) if by_mass else count_above(logits, size, pivot)
        if amount == wanted:
            return pivot
        if amount > wanted:
            low = middle
        else:
            high = middle


@kernel
def locate(scores: Pointer, weights: Pointer, size: int, pivot: float, masses: Pointer, target: float) -> int:
    """The token at which the running weight passes `target`. Never one of zero weight, however the sums round."""
    first = 0
    rest = target
    for group in range(-(-size // GROUP)):
        if masses[group] > 0 and target >= 0:
            first = group * GROUP
            rest = target
            target -= masses[group]
    token = 0
    for i in range(first, min(first + GROUP, size)):
        if scores[i] > pivot and weights[i] > 0 and rest >= 0:
            token = i
            rest -= weights[i]
    return token


@kernel
def rank_by_typicality(logits: Pointer, weights: Pointer, size: int, top: float, pivot: float) -> None:
    """Drops the tokens under the pivot, and replaces each logit by minus its distance from the expected logit."""
    mass = full(0.0)
    weighted = full(0.0)
    for i in range(0, size, 16):
        kept = where_above(load(logits, i), pivot, load(weights, i))
        store(weights, i, kept)
        mass = mass + kept
        weighted = weighted + where_above(kept, 0.0, kept * (load(logits, i) - top))
    expected = total(weighted) / total(mass)
    for i in range(0, size, 16):
        difference = load(logits, i) - top - expected
        store(logits, i, smaller(difference, 0.0 - difference))


@kernel
def first_equal(logits: Pointer, size: int, top: float) -> int:
    for first in range(0, size, 16):
        if largest(load(logits, first)) == top:
            for token in range(first, first + 16):
                if logits[token] == top:
                    return token
    return NOT_FINITE


@kernel
def draw(logits: Pointer, size: int, draws: DrawSettings, row: int, scratch: Pointer) -> int:
    """`size` includes the padding, which is -inf."""
    weights = scratch
    masses = at(scratch, size)
    temperature = draws.temperatures[row]
    top_k = draws.top_ks[row]
    top_p = draws.top_ps[row]
    min_p = draws.min_ps[row]
    typical_p = draws.typical_ps[row]
    top = maximum(logits, size)
    if not np.isfinite(top):
        return NOT_FINITE
    if temperature == 0:
        return first_equal(logits, size, top)
    for i in range(0, size, 16):
        store(weights, i, exp2((load(logits, i) - top) * (LOG2_E / temperature)))

    pivot = find_pivot(logits, weights, size, top, masses, float(top_k), False) if top_k else -np.inf
    mass = mass_above(logits, weights, size, pivot, masses)
    nucleus = top_p * mass if top_p < 1 else np.inf
    if min_p > 0:
        pivot = max(pivot, np.nextafter(np.float32(top + temperature * np.log(min_p)), np.float32(-np.inf)))
        mass = mass_above(logits, weights, size, pivot, masses)
    if typical_p < 1:  # it needs the nucleus's exact edge, and then has a nucleus of its own
        if nucleus < mass:
            pivot = max(pivot, find_pivot(logits, weights, size, top, masses, max(nucleus, 1.0), True))
        rank_by_typicality(logits, weights, size, top, pivot)
        pivot = -np.inf
        mass = mass_above(logits, weights, size, pivot, masses)
        nucleus = typical_p * mass

    # By rejection: a token is in the nucleus unless those of a higher score fill it. If it is not, neither is any token
    # of a lower score, so the next draw is from above it.
    attempt = 0
    while True:
        token = locate(logits, weights, size, pivot, masses, uniform(draws.keys[row], attempt) * mass)
        if not (nucleus < np.inf and logits[token] > pivot):
            return token
        pivot = logits[token]
        attempt += 1
        mass = mass_above(logits, weights, size, pivot, masses)
        if mass < nucleus or mass == 0:
            return token
