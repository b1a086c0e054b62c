"""Which guesses are made. That they never change a token is in test_scheduler.py."""

import numpy as np
import pytest

from model.engine.slots import Slots
from model.engine.speculation import GuessBudget, add_guesses, guess

LOOP = [1, 2, 3, 4, 5] * 4
ONE_MATCH = [7, 8, 9, 10, 7]
ALL_NEW = [20, 21, 20, 22]


def guessed(histories, budget, final=63):
    table = Slots(len(histories), 64)
    for slot, history in enumerate(histories):
        table.tokens[slot, : len(history)] = history
        table.known[slot] = len(history)
    table.final[:] = final
    counts = add_guesses(table, np.arange(len(histories)), budget)
    if counts is None:
        return None
    return [table.tokens[slot, known : known + counts[slot]].tolist() for slot, known in enumerate(table.known)]


@pytest.mark.parametrize(("history", "expected"), [(LOOP, [1, 2, 3]), (ONE_MATCH, [8]), (ALL_NEW, [20]), ([5], [5])])
def test_a_lone_stream_gets_even_unlikely_guesses(history, expected):
    assert guessed([history], GuessBudget(0, 16, 64)) == [expected]


def test_a_full_step_gets_only_likely_guesses():
    assert guessed([LOOP, ONE_MATCH, ALL_NEW] * 5, GuessBudget(0, 16, 64)) == [[1, 2, 3], [], []] * 5


def test_guesses_stay_within_the_step_and_the_text():
    assert guessed([LOOP] * 3, GuessBudget(0, 16, 7)) == [[1, 2, 3], [1], []]
    assert guessed([LOOP], GuessBudget(0, 16, 64), final=len(LOOP) + 1) == [[1]]


def test_without_a_fixed_cost_only_spare_rows_are_filled():
    assert guessed([LOOP] * 2, GuessBudget(6, 0, 64)) == [[1, 2]] * 2
    assert guessed([LOOP] * 4, GuessBudget(6, 0, 64)) is None


def test_bytes_that_match_across_two_tokens_are_no_match():
    assert guess(np.array([256, 0, 70000, 1], np.int32), 3, 0.1).tolist() == []
