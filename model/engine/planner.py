"""Turns the running sequences into a step, and takes the step's tokens back. It handles only integers.

There is no prefill phase and no decode phase. A running sequence has tokens *known* and tokens *computed*, and each
step spends one budget of rows on closing the gaps. When a gap closes, a token is drawn, and it opens again by one.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from model.backends.step import LAST_DRAWN, NOT_FINITE, Ints, Step
from model.engine.request import Ending
from model.engine.scheduler import Scheduler
from model.engine.sequence import Sequence
from model.engine.slots import Indices
from model.engine.speculation import GuessBudget, accept_guesses, add_guesses


class PlannedRows(NamedTuple):
    slots: Indices  # [rows]
    positions: Indices  # [rows]
    picks: Indices  # the rows whose logits are wanted: first those to draw from, then those only scored
    draws: int


class StepPlan(NamedTuple):
    step: Step
    slots: Indices  # [picks]
    positions: Indices  # [picks]: of the token that each pick predicts
    releases: NDArray[np.int64]  # [picks]: `Slots.releases` when the step was planned
    speculative: bool  # a slot may have several draws, all but the first after a guess
    windows_read: list[Sequence]  # those that this step reads to the end


class StepResult(NamedTuple):
    picks: Indices  # those of the plan's picks that count, the draws first
    slots: Indices  # of the draws among them
    tokens: Ints  # likewise
    endings: list[tuple[Sequence, Ending]]


class Planner:
    def __init__(self, scheduler: Scheduler, end_ids: Collection[int], spare_rows: int, fixed_cost_rows: int) -> None:
        """The last two arguments are the back end's, and say which guesses are worth their rows."""
        self.scheduler = scheduler
        self.slots = scheduler.slots
        self.capacity = scheduler.capacity
        self.guess_budget = GuessBudget(spare_rows, fixed_cost_rows, min(self.capacity.rows, self.capacity.picks))
        self.is_end = np.zeros(self.capacity.vocab_size, np.bool_)
        self.is_end[list(end_ids)] = True

    def plan(self) -> StepPlan | None:
        """None if there is nothing to compute."""
        table = self.slots
        gaps = table.gaps()
        active = gaps.nonzero()[0]
        if not len(active):
            return None
        guesses = None
        if self.scheduler.reading:
            rows = self._rows_with_prompts(gaps)
        elif (guesses := add_guesses(table, active, self.guess_budget)) is not None:
            rows = self._rows_of(active, 1 + guesses)
        else:
            rows = PlannedRows(active, table.computed[active], np.arange(len(active)), len(active))
            table.computed[active] += 1

        tokens = table.tokens[rows.slots, rows.positions]
        pick_slots = rows.slots[rows.picks]
        predicted = rows.positions[rows.picks] + 1
        draw_slots = pick_slots[: rows.draws]
        draw_positions = predicted[: rows.draws]
        if guesses is None:  # so that the next step can be planned before this one's tokens have come
            table.tokens[draw_slots, draw_positions] = LAST_DRAWN
            table.known[draw_slots] = draw_positions + 1
        step = Step(
            tokens=tokens,
            positions=rows.positions.astype(np.int32),
            slots=rows.slots.astype(np.int32),
            page_table=table.page_table,
            picks=rows.picks.astype(np.int32),
            draws=table.draws(draw_slots, draw_positions),
        )
        windows_read = self.scheduler.note_planned(len(tokens))
        return StepPlan(step, pick_slots, predicted, table.releases[pick_slots], guesses is not None, windows_read)

    def _rows_of(self, slots: Indices, counts: Indices) -> PlannedRows:
        """The next `counts` tokens of each slot, which from now on count as computed. Every row is drawn from."""
        first_rows = counts.cumsum() - counts
        row_slots = slots.repeat(counts)
        rows = np.arange(len(row_slots))
        positions = rows + (self.slots.computed[slots] - first_rows).repeat(counts)
        self.slots.computed[slots] += counts
        return PlannedRows(row_slots, positions, rows, len(rows))

    def _rows_with_prompts(self, gaps: Indices) -> PlannedRows:
        table = self.slots
        counts = self._share_rows(gaps)
        active = counts.nonzero()[0]
        rows = self._rows_of(active, counts[active])
        predicted = rows.positions + 1
        drawn_from = np.flatnonzero(predicted == table.known[rows.slots])
        picks = [drawn_from]
        for slot, sequence in self.scheduler.reading.items():
            tokens, score_from = sequence.window
            if score_from:
                picks.append(
                    np.flatnonzero((rows.slots == slot) & (score_from <= predicted) & (predicted < len(tokens)))
                )
        return rows._replace(picks=np.concatenate(picks), draws=len(drawn_from))

    def _share_rows(self, gaps: Indices) -> Indices:
        """Each slot's rows in this step. Decoding rows come first, and prompts share the rest, the oldest first.

        A small request that went ahead of the queue comes before the other prompts, but takes only half of the rows.
        """
        reading = self.scheduler.reading
        express = self.scheduler.express
        counts = gaps.copy()
        counts[list(reading)] = 0
        decoding = int(counts.sum())
        rows_left = self.capacity.rows - decoding
        picks_left = self.capacity.picks - decoding
        for slot in sorted(reading, key=lambda slot: slot != express):
            tokens, score_from = reading[slot].window
            first_picked = (score_from or len(tokens)) - 1
            unpicked = max(first_picked - int(self.slots.computed[slot]), 0)
            share = -(-rows_left // 2) if slot == express and len(reading) > 1 else rows_left
            count = min(int(gaps[slot]), share, unpicked + picks_left)
            counts[slot] = count
            rows_left -= count
            picks_left -= max(count - unpicked, 0)
        return counts

    def settle(self, plan: StepPlan, drawn: Ints, broken_picks: Collection[int] = ()) -> StepResult:
        """Takes a step's tokens, and releases the sequences that they complete.

        `broken_picks` are those whose log-probabilities are not finite.
        """
        table = self.slots
        counting = plan.releases == table.releases[plan.slots]
        if plan.speculative:
            ends_text = self.is_end[drawn] & table.heeds_eos[plan.slots]
            accept_guesses(table, plan.step, drawn, ends_text, counting)
        endings: list[tuple[Sequence, Ending]] = []
        if broken_picks or NOT_FINITE in drawn.tolist():
            endings += self._fail(plan, [*broken_picks, *np.flatnonzero(drawn == NOT_FINITE)], counting)

        picks = counting.nonzero()[0]
        slots = plan.slots[picks]
        positions = plan.positions[picks]
        tokens = drawn[counting[: len(drawn)]]
        draw_slots = slots[: len(tokens)]
        table.tokens[draw_slots, positions[: len(tokens)]] = tokens

        at_final = slots[positions == table.final[slots]].tolist()
        for slot in draw_slots[self.is_end[tokens] & table.heeds_eos[draw_slots]].tolist():
            endings.append((table.running[slot], "eos"))
            self.scheduler.release(table.running[slot])
        for slot in at_final:
            sequence = table.running.get(slot)  # unless it has just ended
            if sequence and not self.scheduler.finish_window(slot):
                endings.append((sequence, "length"))
        return StepResult(picks, draw_slots, tokens, endings)

    def _fail(self, plan: StepPlan, picks: list[int], counting: NDArray[np.bool_]) -> list[tuple[Sequence, Ending]]:
        """Ends the sequences of those of the picks that count, and makes none of their picks count."""
        failed: list[tuple[Sequence, Ending]] = []
        for pick in picks:
            if counting[pick]:
                slot = int(plan.slots[pick])
                counting[plan.slots == slot] = False
                failed.append((self.slots.running[slot], "not_finite"))
                self.scheduler.release(self.slots.running[slot], reusable=False)
        return failed
