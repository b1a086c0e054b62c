"""Speculation: guessing the next tokens from what followed the same words earlier in the text.

A guess is one more row in a step. It counts only if the real draw for its position turns out to be the same token,
so guessing changes how soon tokens come, and never which.
"""

from collections import Counter

import numpy as np

from model.backends.step import Ints

LONGEST_MATCH = 4


def guess(history: Ints, most: int) -> Ints:
    """What followed the latest, longest match of the history's end. A longer match earns more guesses."""
    ends = (history[:-1] == history[-1]).nonzero()[0]
    if not len(ends):  # after a new word, the commonest token is as good a guess as any
        [(commonest, _)] = Counter(history[-128:].tolist()).most_common(1)
        return np.full(min(most, 1), commonest, history.dtype)
    matched = 1
    while matched < min(LONGEST_MATCH, len(history)):
        longer = ends[(ends >= matched) & (history[ends - matched] == history[-1 - matched])]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    return history[ends[-1] + 1 :][: most if matched == LONGEST_MATCH else min(most, matched)]
