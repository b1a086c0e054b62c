"""Speculation: guessing the next tokens from what followed the same words earlier in the text.

A guess is one more row in a step. It counts only if the real draw for its position turns out to be the same token,
so guessing changes how soon tokens come, and never which.
"""

from collections import Counter

import numpy as np
from numpy.typing import NDArray

from model.backends.step import Ints, Step
from model.engine.slots import Indices, Slots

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
        ends = longer
        matched += 1
    count = most if matched == LONGEST_MATCH else min(most, matched)
    following = ends[-1] + 1
    return history[following : following + count]


def add_guesses(table: Slots, slots: Indices, rows: int) -> Indices | None:
    """Writes guesses after the known tokens, for a step of at most `rows` rows.

    Returns how many each slot got, or None if there are none.
    """
    counts = np.zeros_like(slots)
    share = rows // len(slots) - 1
    for index, slot in enumerate(slots.tolist()):
        known = table.known[slot]
        guesses = guess(table.tokens[slot, :known], min(share, table.final[slot] - known))
        table.tokens[slot, known : known + len(guesses)] = guesses
        counts[index] = len(guesses)
    return counts if counts.any() else None


def accept_guesses(
    table: Slots, step: Step, drawn: Ints, ends_text: NDArray[np.bool_], counting: NDArray[np.bool_]
) -> None:
    """Clears `counting` for each row after a wrong guess or after the text's end, and forgets what those computed."""
    slots = step.slots.tolist()
    for row, slot in enumerate(slots):
        is_guess = row > 0 and slots[row - 1] == slot
        if is_guess:
            was_right = step.tokens[row] == drawn[row - 1]
            counting[row] = counting[row - 1] and was_right and not ends_text[row - 1]
        if counting[row]:
            table.computed[slot] = step.positions[row] + 1
            table.known[slot] = step.positions[row] + 2
