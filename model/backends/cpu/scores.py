"""Reduces a row of logits to its scores. model/backends/scores.py says what they are, and has the plain twin."""

import numpy as np

from model.backends.cpu.jit import kernel
from model.backends.cpu.sampler import count_above, maximum
from model.backends.cpu.simd import LOG2_E, Pointer, exp2, full, load, total, where_above
from model.backends.cpu.state import ScoreSettings
from model.backends.step import Column


@kernel
def score(logits: Pointer, size: int, settings: ScoreSettings, row: int, out: Pointer) -> None:
    """`size` includes the padding, which is -inf."""
    top = maximum(logits, size)
    wants_boundary = len(settings.boundaries) > 0
    masses = full(0.0)
    boundary_masses = full(0.0)
    weighted_logits = full(0.0)
    for i in range(0, size, 16):
        shifted = load(logits, i) - top
        weights = exp2(shifted * LOG2_E)
        masses = masses + weights
        if wants_boundary:
            boundary_masses = boundary_masses + weights * load(settings.boundaries, i)
        if settings.wants_details:
            weighted_logits = weighted_logits + where_above(weights, 0.0, weights * shifted)

    mass = total(masses)
    chosen = logits[settings.targets[row]]
    out[Column.LOGPROB.value] = chosen - top - np.log(mass)
    out[Column.BOUNDARY.value] = np.log(total(boundary_masses) / mass)
    out[Column.ENTROPY.value] = np.log(mass) - total(weighted_logits) / mass
    out[Column.RANK.value] = 1 + count_above(logits, size, float(chosen)) if settings.wants_details else 0
