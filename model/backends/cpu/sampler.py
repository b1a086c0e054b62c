"""Exact sampling with no sort. Every filter comes down to a pivot: only tokens above it can be drawn.

Three arrays a row: each token's *merit*, which the pivot is compared with (its logit, except for typical-p); its
*weight*, the unnormalised probability; and the *masses*, a sum of weights for each group of tokens.
"""

import numpy as np

from model.backends.cpu.simd import (
    LOG2_E,
    Pointer,
    at,
    exp2,
    full,
    kernel,
    largest,
    load,
    maximum,
    smaller,
    store,
    total,
    where_above,
)
from model.backends.cpu.state import Batch, Memory

GROUP = 256


@kernel
def log_softmax(logits: Pointer, size: int, out: Pointer) -> None:
    top, mass = maximum(logits, size), full(0.0)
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
def count_above(merits: Pointer, size: int, pivot: float) -> float:
    counts = full(0.0)
    for i in range(0, size, 16):
        counts = counts + where_above(load(merits, i), pivot, 1.0)
    return float(total(counts))


@kernel
def mass_above(merits: Pointer, weights: Pointer, size: int, pivot: float, masses: Pointer) -> float:
    """The weight of all the tokens above the pivot. Leaves each group's share in `masses`."""
    mass = 0.0
    for first in range(0, size, GROUP):
        sums = full(0.0)
        for i in range(first, min(first + GROUP, size), 16):
            sums = sums + where_above(load(merits, i), pivot, load(weights, i))
        masses[first // GROUP] = total(sums)
        mass += masses[first // GROUP]
    return mass


@kernel
def find_pivot(
    logits: Pointer, weights: Pointer, size: int, top: float, masses: Pointer, wanted: float, by_mass: bool
) -> float:
    """The highest pivot, as far as tokens tell pivots apart, that leaves the wanted count or mass above it."""
    gap, low, high = 8.0, np.float32(-np.inf), np.float32(top)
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
def locate(merits: Pointer, weights: Pointer, size: int, pivot: float, masses: Pointer, target: float) -> int:
    """The token at which the running weight passes `target`. Never one of zero weight, however the sums round."""
    first, rest = 0, target
    for group in range(-(-size // GROUP)):
        if masses[group] > 0 and target >= 0:
            first, rest = group * GROUP, target
            target -= masses[group]
    token = 0
    for i in range(first, min(first + GROUP, size)):
        if merits[i] > pivot and weights[i] > 0 and rest >= 0:
            token = i
            rest -= weights[i]
    return token


@kernel
def rank_by_typicality(logits: Pointer, weights: Pointer, size: int, top: float, pivot: float) -> None:
    """Drops the tokens under the pivot, and replaces each logit by minus its distance from the expected logit."""
    mass, weighted = full(0.0), full(0.0)
    for i in range(0, size, 16):
        kept = where_above(load(logits, i), pivot, load(weights, i))
        store(weights, i, kept)
        mass, weighted = mass + kept, weighted + where_above(kept, 0.0, kept * (load(logits, i) - top))
    expected = total(weighted) / total(mass)
    for i in range(0, size, 16):
        difference = load(logits, i) - top - expected
        store(logits, i, smaller(difference, 0.0 - difference))


@kernel
def first_equal(logits: Pointer, size: int, top: float) -> int:
    """Even a row of NaN gives a real token, never one of the padding."""
    for first in range(0, size, 16):
        if largest(load(logits, first)) == top > -np.inf:
            for token in range(first, first + 16):
                if logits[token] == top:
                    return token
    return 0


@kernel
def draw(memory: Memory, batch: Batch, row: int, scratch: Pointer) -> int:
    size = memory.logits.shape[1]  # the padding is -inf
    logits, weights, masses = at(memory.logits, row * size), scratch, at(scratch, size)
    top, temperature = maximum(logits, size), batch.temperatures[row]
    top_k, top_p, min_p, typical_p = batch.top_ks[row], batch.top_ps[row], batch.min_ps[row], batch.typical_ps[row]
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

    # By rejection: a token is in the nucleus unless those of more merit fill it. If it is not, neither is any token
    # of less merit, so the next draw is from above it.
    attempt = 0
    while True:
        token = locate(logits, weights, size, pivot, masses, uniform(batch.keys[row], attempt) * mass)
        if not (nucleus < np.inf and logits[token] > pivot):
            return token
        pivot, attempt = logits[token], attempt + 1
        mass = mass_above(logits, weights, size, pivot, masses)
        if mass < nucleus or mass == 0:
            return token
