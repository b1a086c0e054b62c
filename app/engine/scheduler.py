"""Decides what each step computes, and keeps the books. Integers only: it never sees a tensor.

There is no prefill phase and no decode phase. A running sequence has tokens *known* and tokens *computed*, and each
step spends one budget of rows on closing the gaps. When a gap closes, a token is drawn, and it opens again by one.

A sequence keeps one slot of the tables below, and all the pages it can ever need, from admission to release. So
nothing is preempted, and planning a step is a few array operations however many sequences run.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from app.engine.guesses import guess
from app.engine.messages import Ending, Options
from app.engine.pages import Pages
from app.engine.sequence import Queue, Sequence
from model.backends.step import LAST_DRAWN, PAGE, Capacity, Draws, Ints, Step, pages_for

POSITION_STRIDE = np.int64(0x2545F4914F6CDD1D)  # any odd number: it spreads a sequence's positions over the keys
NO_TOKEN = -2

Indices = NDArray[np.intp]  # NumPy converts any other type of index at each use


class Admission(NamedTuple):
    sequence: Sequence
    reused: int
    copy: tuple[int, int] | None


class Plan(NamedTuple):
    step: Step
    slots: Indices  # [picks]
    positions: Indices  # [picks]: of the token that each pick predicts
    tenures: NDArray[np.int64]  # [picks]: tells whether the slot has changed hands since
    guessed: bool


class Outcome(NamedTuple):
    picks: Indices  # those of the plan's picks that count, the draws first
    owners: Ints  # for each of them
    ids: NDArray[np.int64]
    tokens: Ints  # for the draws among them
    endings: list[tuple[Sequence, Ending]]


def edits_logits(options: Options) -> bool:
    penalised = options.repetition_penalty != 1 or options.presence_penalty or options.frequency_penalty
    return bool(penalised or options.no_repeat_ngram_size or options.logit_bias or options.min_tokens)


class Scheduler:
    def __init__(self, capacity: Capacity, context: int, eos_id: int | None, idle_pages: int, spare_rows: int) -> None:
        self.capacity, self.context, self.eos_id = capacity, context, eos_id
        self.spare_rows = min(spare_rows, capacity.rows, capacity.picks)
        self.queue, self.pages = Queue(), Pages(capacity.pages, idle_pages)
        self.running: dict[int, Sequence] = {}  # by slot, the oldest first
        self.reading: dict[int, Sequence] = {}  # those with some of the prompt still to plan
        self.free_slots = list(range(capacity.slots))[::-1]

        slots = capacity.slots
        self.tokens = np.zeros((slots, context), np.int32)
        self.page_table = np.zeros((slots, pages_for(context)), np.int32)
        # Counted from planning on: a token that is still being drawn is known, as LAST_DRAWN.
        self.known, self.computed, self.last = np.zeros((3, slots), np.intp)  # last: the final token's position
        self.owners, self.stop_ids, self.top_ks, self.logprobs, self.prompt_logprobs = np.zeros((5, slots), np.int32)
        self.ids, self.tenures, self.keys = np.zeros((3, slots), np.int64)
        self.temperatures, self.top_ps, self.min_ps, self.typical_ps = np.zeros((4, slots), np.float32)
        self.edited = np.zeros(slots, np.bool_)
        self.special: set[int] = set()  # the slots whose logits are edited or scored

    def admit(self) -> list[Admission]:
        """Starts sequences while the next step has rows to spare. Nobody overtakes one that is waiting for pages."""
        admitted: list[Admission] = []
        if not (self.queue and self.free_slots):
            return admitted
        spare = self.capacity.rows - int(self._gaps().sum())
        while self.queue and self.free_slots and spare > 0:
            sequence = self.queue.next()
            if self.pages.most_idle and sequence.leader and sequence.leader.slot in self.reading:
                break  # in a step or two, the prompt that they share will be in the cache
            last = min(len(sequence.prompt) + sequence.remaining, self.context) - 1
            # Pages hold no logits, so the rows that are scored or drawn from have to be computed.
            prefix = sequence.prompt[: (sequence.score_from or len(sequence.prompt)) - 1]
            reservation = self.pages.reserve(pages_for(last), sequence.request.tenant, prefix)
            if reservation is None:
                break
            self.queue.remove(sequence)
            sequence.pages = reservation.pages
            self._seat(sequence, reservation.reused, last)
            admitted.append(Admission(sequence, reservation.reused, reservation.copy))
            spare -= len(sequence.prompt) - reservation.reused
        return admitted

    def _seat(self, sequence: Sequence, computed: int, last: int) -> None:
        slot = sequence.slot = self.free_slots.pop()
        options, known = sequence.request.options, len(sequence.prompt)
        self.running[slot] = self.reading[slot] = sequence
        self.tokens[slot, :known], self.page_table[slot, : len(sequence.pages)] = sequence.prompt, sequence.pages
        self.known[slot], self.computed[slot], self.last[slot] = known, computed, last
        self.owners[slot], self.ids[slot] = sequence.owner, sequence.id
        self.keys[slot] = sequence.key ^ sequence.dropped  # each window of a long text has noise of its own
        self.stop_ids[slot] = NO_TOKEN if options.ignore_eos or self.eos_id is None else self.eos_id
        self.temperatures[slot] = options.temperature if options.temperature >= 1e-6 else 0
        self.top_ks[slot] = options.top_k if options.top_k < self.capacity.vocab_size else 0
        self.top_ps[slot], self.min_ps[slot], self.typical_ps[slot] = options.top_p, options.min_p, options.typical_p
        self.logprobs[slot] = -1 if options.logprobs is None else options.logprobs
        self.prompt_logprobs[slot] = options.prompt_logprobs or 0
        self.edited[slot] = edits_logits(options) or bool(sequence.healed)
        if self.edited[slot] or options.logprobs is not None or sequence.score_from:
            self.special.add(slot)

    def release(self, sequence: Sequence) -> None:
        """The one way out, whether the sequence waits or runs. A draw that is still in flight will be ignored."""
        slot, sequence.slot = sequence.slot, None
        if slot is None:
            self.queue.remove(sequence)
            return
        whole_pages = self.tokens[slot, : self.computed[slot] // PAGE * PAGE]
        filed = 0 if slot in self.reading else (len(sequence.prompt) - 1) // PAGE
        self.pages.remember(sequence.pages, sequence.request.tenant, whole_pages, filed)
        self.pages.release(sequence.pages)
        self.known[slot] = self.computed[slot] = self.last[slot] = 0
        self.tenures[slot] += 1
        del self.running[slot]
        self.reading.pop(slot, None)
        self.special.discard(slot)
        self.free_slots.append(slot)

    def _gaps(self) -> Indices:
        """The final token is never computed, since nothing follows it."""
        return np.minimum(self.known, self.last) - self.computed

    def plan(self) -> Plan | None:
        counts = self._gaps()
        scored = self._share_out(counts) if self.reading else []
        slots = counts.nonzero()[0]
        if not len(slots):
            return None
        counts = counts[slots]
        drawing = self.computed[slots] + counts == self.known[slots]
        guesses = self._guess(slots, counts) if len(slots) < self.spare_rows and not self.reading else None
        if guesses is not None:
            counts += guesses

        ends = counts.cumsum()
        row_slots = slots.repeat(counts)
        rows = np.arange(len(row_slots))
        positions = rows + (self.computed[slots] + counts - ends).repeat(counts)
        tokens = self.tokens[row_slots, positions]
        drawn = rows if guesses is not None else ends[drawing] - 1
        picks = np.concatenate([drawn, *(rows[(row_slots == slot)][first:end] for slot, first, end in scored)])
        pick_slots, predicted = row_slots[picks], positions[picks] + 1

        self.computed[slots] += counts
        if guesses is None:
            self.tokens[pick_slots[: len(drawn)], predicted[: len(drawn)]] = LAST_DRAWN
            self.known[slots] += drawing
        self._file_read_prompts()
        draws = self._draws(pick_slots[: len(drawn)], predicted[: len(drawn)])
        step = Step(
            tokens,
            positions.astype(np.int32),
            row_slots.astype(np.int32),
            self.page_table,
            picks.astype(np.int32),
            draws,
        )
        return Plan(step, pick_slots, predicted, self.tenures[pick_slots], guesses is not None)

    def _share_out(self, counts: Indices) -> list[tuple[int, int, int]]:
        """Cuts the prompts' gaps down to what the step has left after the decoding rows, the oldest first.

        Returns the rows to score, as (slot, first, end) within each prompt's piece.
        """
        gaps = {slot: int(counts[slot]) for slot in self.reading}
        counts[list(gaps)] = 0
        decoding = int(counts.sum())
        rows, picks, scored = self.capacity.rows - decoding, self.capacity.picks - decoding, []
        for slot, sequence in self.reading.items():
            start, final = int(self.computed[slot]), len(sequence.prompt) - 1
            unpicked = max((sequence.score_from or final + 1) - 1 - start, 0)
            count = counts[slot] = min(gaps[slot], rows, unpicked + picks)
            rows, picks = rows - count, picks - max(count - unpicked, 0)
            if sequence.score_from:
                scored.append((slot, unpicked, min(count, final - start)))
        return scored

    def _file_read_prompts(self) -> None:
        """Steps run in order, so a prompt can be reused as soon as it is planned."""
        for slot, sequence in list(self.reading.items()):
            if self.computed[slot] >= min(len(sequence.prompt), self.last[slot]):
                self.pages.remember(sequence.pages, sequence.request.tenant, sequence.prompt[:-1])
                del self.reading[slot]

    def _guess(self, slots: Indices, counts: Indices) -> Indices | None:
        """Writes guesses after the known tokens. Returns how many each slot got, or None if there are none."""
        guesses, share = np.zeros_like(counts), self.spare_rows // len(slots) - 1
        for index, slot in enumerate(slots.tolist()):
            known = self.known[slot]
            tokens = guess(self.tokens[slot, :known], min(share, self.last[slot] - known))
            self.tokens[slot, known : known + len(tokens)], guesses[index] = tokens, len(tokens)
        return guesses if guesses.any() else None

    def _draws(self, slots: Indices, positions: Indices) -> Draws:
        keys = self.keys[slots] + positions * POSITION_STRIDE
        fractions = self.top_ps[slots], self.min_ps[slots], self.typical_ps[slots]
        return Draws(keys, self.temperatures[slots], self.top_ks[slots], *fractions)

    def settle(self, plan: Plan, drawn: Ints) -> Outcome:
        """Takes a step's tokens, and releases the sequences that they complete."""
        counting = plan.tenures == self.tenures[plan.slots]
        if plan.guessed:
            self._check_guesses(plan, drawn, counting)
        picks = counting.nonzero()[0]
        slots, positions, tokens = plan.slots[picks], plan.positions[picks], drawn[counting[: len(drawn)]]
        self.tokens[slots[: len(tokens)], positions[: len(tokens)]] = tokens

        outcome = Outcome(picks, self.owners[slots], self.ids[slots], tokens, [])
        stopped = np.zeros(len(picks), np.bool_)
        stopped[: len(tokens)] = tokens == self.stop_ids[slots[: len(tokens)]]
        for index in (stopped | (positions == self.last[slots])).nonzero()[0].tolist():
            slot = int(slots[index])
            sequence = self.running[slot]
            self.release(sequence)
            if stopped[index] or not self._slide(sequence, self.tokens[slot, : positions[index] + 1]):
                outcome.endings.append((sequence, "eos" if stopped[index] else "length"))
        return outcome

    def _check_guesses(self, plan: Plan, drawn: Ints, counting: NDArray[np.bool_]) -> None:
        """A draw counts if every guess before it was right. What was computed from a wrong guess is forgotten."""
        for pick, (slot, position) in enumerate(zip(plan.slots.tolist(), plan.positions.tolist(), strict=True)):
            if pick and plan.slots[pick - 1] == slot:
                counting[pick] = counting[pick - 1] and plan.step.tokens[pick] == drawn[pick - 1] != self.stop_ids[slot]
            if counting[pick]:
                self.computed[slot], self.known[slot] = position, position + 1

    def _slide(self, sequence: Sequence, window: Ints) -> bool:
        """If the sequence is to go on past a full context, puts it first in the queue with the newest half."""
        drawn = len(window) - len(sequence.prompt)
        if not sequence.request.options.sliding_window or drawn == sequence.remaining:
            return False
        sequence.prompt = window[-(self.context // 2) :].copy()
        sequence.generated += drawn
        sequence.dropped += len(window) - len(sequence.prompt)
        sequence.score_from, sequence.leader, sequence.healed = None, None, b""
        self.queue.add(sequence, first=True)
        return True
