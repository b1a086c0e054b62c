"""Speculation: guessing the next tokens from what followed the same words earlier in the text.

A guess is one more row in a step. It counts only if the real draw for its position turns out to be the same token,
so guessing changes how soon tokens come, and never which.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from model.backends.step import Ints, Step
from model.engine.slots import Indices, Slots

TOKEN_BYTES = 4
# By a match's length, how many imagined occurrences count against its guess. It is fitted to GPT-2's text at
# temperature 0.8, where one earlier occurrence of a single token predicts the next about one time in seven.
DOUBT = {4: 0.4, 3: 0.8, 2: 2.0, 1: 6.0}
COMMONEST_CHANCE = 0.07
SPARE_CHANCE = 0.03  # under this, a guess is not worth even a spare row
MOST_GUESSES = 3  # for one sequence, unless there are spare rows for more


class GuessBudget(NamedTuple):
    spare_rows: int  # see Backend
    fixed_cost_rows: int  # likewise
    most_rows: int


def next_guess(history: bytes, least_chance: float) -> tuple[bytes, float]:
    """What followed the latest, longest match of the history's end, and the chance that it follows again.

    The history is int32 tokens as bytes, which Python searches several times faster than NumPy compares arrays.
    """
    last = len(history) - TOKEN_BYTES
    for length, doubt in DOUBT.items():
        ending = history[-length * TOKEN_BYTES :]
        start = history.rfind(ending, 0, last)
        if start >= 0 and start % TOKEN_BYTES == 0:
            longer = history[start : start + len(ending) + TOKEN_BYTES]
            return longer[-TOKEN_BYTES:], history.count(longer) / (history.count(ending, 0, last) + doubt)
    if least_chance > COMMONEST_CHANCE:
        return b"", 0
    # After a new word, the commonest token is as good a guess as any.
    [(commonest, _)] = Counter(np.frombuffer(history, np.int32)[-128:].tolist()).most_common(1)
    return np.int32(commonest).tobytes(), COMMONEST_CHANCE


def guess(history: Ints, most: int, least_chance: float) -> Ints:
    """Up to `most` tokens, for as long as the chance that they are all right stays above `least_chance`."""
    text = history.tobytes()
    for _ in range(most):
        token, chance = next_guess(text, least_chance)
        if chance <= least_chance:
            break
        text += token
        least_chance /= chance
    return np.frombuffer(text, np.int32)[len(history) :]


def add_guesses(table: Slots, slots: Indices, budget: GuessBudget) -> Indices | None:
    """Writes guesses after the known tokens. Returns how many each slot got, or None if there are none.

    A guess costs a row. It may earn a token, whose usual price is a row and a share of the step's fixed cost.
    """
    streams = len(slots)
    spare = budget.spare_rows // streams - 1
    if budget.fixed_cost_rows:
        least_chance = streams / (streams + budget.fixed_cost_rows)
        share = max(spare, MOST_GUESSES)
    elif spare > 0:
        least_chance = SPARE_CHANCE
        share = spare
    elif table.constrained and budget.spare_rows:
        least_chance = 1
        share = 0
    else:
        return None
    counts = np.zeros_like(slots)
    rows_left = budget.most_rows - streams
    rows = zip(slots.tolist(), table.known[slots].tolist(), table.final[slots].tolist(), strict=True)
    for index, (slot, known, final) in enumerate(rows):
        guesses = guess(table.tokens[slot, :known], min(share, final - known, rows_left), least_chance).tolist()
        constraint = table.running[slot].constraint if slot in table.constrained else None
        if constraint:  # the tokens that it forces are always worth a row
            guesses = constraint.guesses(guesses, most=min(final - known, rows_left))
        if count := len(guesses):
            table.tokens[slot, known : known + count] = guesses
            counts[index] = count
            rows_left -= count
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
