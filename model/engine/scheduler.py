"""Decides which sequences run. It handles only integers, and never sees a tensor.

Sequences are admitted in the order of the queue, each with a slot and all the pages that it can need. There is one
exception, so that a small request need not wait minutes for large ones: it may go ahead of them, and take the place of
one of their sequences. That sequence is preempted: it returns to the queue with the tokens that it has, and later draws
the very tokens that it would have drawn.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from model.backends.step import PAGE, Capacity, pages_for
from model.engine.pages import PageCopy, Pages
from model.engine.sequence import Sequence
from model.engine.slots import Slots
from model.engine.waiting import WaitingQueue
from model.engine.windows import kept_length

SMALLER = 4  # a request counts as small beside one that asks for this many times its work
# A preempted sequence may have to be read again. To bound that waste, each preempted token spends one unit of a credit.
CREDIT_PER_ROW = 0.5  # earned by each row computed
MOST_CREDIT = 4  # in contexts


class Admission(NamedTuple):
    sequence: Sequence
    slot: int
    reused: int  # tokens that were found in the prefix cache
    copy: PageCopy | None


class Scheduler:
    def __init__(self, capacity: Capacity, context: int, idle_pages: int) -> None:
        self.capacity = capacity
        self.context = context
        self.queue = WaitingQueue()
        self.slots = Slots(capacity.slots, context)
        self.pages = Pages(capacity.pages, idle_pages)
        self.reading: dict[int, Sequence] = {}  # by slot, the oldest first: those with some of their window to plan
        self.express: int | None = None  # the one of them, if any, that went ahead of the queue
        self.preemptions = 0
        self._credit = float(MOST_CREDIT * context)

    def admit(self) -> Iterator[Admission]:
        """Starts sequences while the next step has rows to spare."""
        if not self.queue:
            return
        spare_rows = self.capacity.rows - int(self.slots.gaps().sum())
        full = not self.slots.free
        while self.queue and spare_rows > 0 and not self._awaits_leader(self.queue.first()):
            admission = self._start(self.queue.first())
            if admission is None:
                full = True
                break
            spare_rows -= len(admission.sequence.window.tokens) - admission.reused
            yield admission
        if self.queue and self.express is None and (admission := self._start_small_request(full)):
            self.express = admission.slot
            yield admission

    def _awaits_leader(self, sequence: Sequence) -> bool:
        """In a step or two, the prompt that it shares with its leader will be in the prefix cache."""
        if sequence.context_key and self.pages.most_idle:  # its leader is whoever computes the same context
            return any(other.context_key == sequence.context_key for other in self.reading.values())
        return bool(self.pages.most_idle and sequence.leader and sequence.leader.slot in self.reading)

    def _start(self, sequence: Sequence) -> Admission | None:
        """None if there is no slot for it, or too few pages."""
        if not self.slots.free:
            return None
        final = sequence.final_position(self.context)
        reservation = self.pages.reserve(pages_for(final), sequence.request.tenant, sequence.reusable)
        if reservation is None:
            return None
        self.queue.remove(sequence)
        sequence.pages = reservation.pages
        sequence.slot = self.slots.assign(sequence, reservation.reused, final)
        self.reading[sequence.slot] = sequence
        if reservation.reused == sequence.context_length:
            sequence.context_key = None
        if sequence.preempted:
            sequence.preempted = False
            self._credit += reservation.reused
        return Admission(sequence, sequence.slot, reservation.reused, reservation.copy)

    def _start_small_request(self, full: bool) -> Admission | None:
        """Lets the smallest request go ahead, if it is far smaller than those before it.

        If the engine is `full`, whatever comes free belongs to the first in the queue. The small request then starts
        only by preempting, so that the first is never kept waiting by it.
        """
        sequence = self.queue.smallest()
        largest = max(self.slots.work.max(), self.queue.first().work)
        if SMALLER * sequence.work > largest or self._awaits_leader(sequence):
            return None
        if not full and (admission := self._start(sequence)):
            return admission
        victims = self._choose_victims(sequence)
        for slot in victims:
            self._preempt(slot)
        return self._start(sequence) if victims else None

    def _choose_victims(self, small: Sequence) -> list[int]:
        """Slots of far larger requests that together make room, those with the fewest tokens to read again first."""
        slots = self.slots
        pages = self.pages
        missing = pages_for(small.final_position(self.context)) - (pages.count - pages.held)
        credit = self._credit
        victims = []
        candidates = np.flatnonzero((slots.work >= SMALLER * small.work) & (slots.known <= credit))
        for slot in candidates[slots.known[candidates].argsort()].tolist():
            victim = slots.running[slot]
            has_drawn = len(slots.settled_tokens(slot)) > len(victim.window.tokens)  # so that it always gets on
            if has_drawn and slots.known[slot] <= credit:
                victims.append(slot)
                credit -= slots.known[slot]
                missing -= sum(pages.holders[page] == 1 for page in victim.pages)
                if missing <= 0:
                    return victims
        return []

    def _preempt(self, slot: int) -> None:
        sequence = self.slots.running[slot]
        tokens = self.slots.settled_tokens(slot)
        self.release(sequence)
        sequence.resume_from(tokens, keep=len(tokens))
        sequence.preempted = True
        self.queue.add(sequence, first=True)
        self._credit -= len(tokens)
        self.preemptions += 1

    def note_planned(self, rows: int) -> list[Sequence]:
        """Returns the sequences whose windows a step has just read to the end.

        Steps run in order, so their pages can be reused from now on.
        """
        self._credit = min(self._credit + CREDIT_PER_ROW * rows, MOST_CREDIT * self.context)
        finished = []
        for slot, sequence in list(self.reading.items()):
            tokens = sequence.window.tokens
            if self.slots.computed[slot] >= min(len(tokens), self.slots.final[slot]):
                self.pages.remember(sequence.pages, sequence.request.tenant, sequence.worth_caching)
                self._stop_reading(slot)
                finished.append(sequence)
        return finished

    def _stop_reading(self, slot: int) -> None:
        self.reading.pop(slot, None)
        if slot == self.express:
            self.express = None

    def release(self, sequence: Sequence, reusable: bool = True) -> None:
        """The one way out, whether the sequence waits or runs. A draw that is still in flight will be ignored."""
        slot = sequence.slot
        if slot is None:
            self.queue.remove(sequence)
            return
        if reusable:
            whole_pages = self.slots.tokens[slot, : self.slots.computed[slot] // PAGE * PAGE]
            already_filed = 0 if slot in self.reading else (len(sequence.window.tokens) - 1) // PAGE
            self.pages.remember(sequence.pages, sequence.request.tenant, whole_pages, already_filed)
        else:
            self.pages.forget(sequence.pages)
        self.pages.release(sequence.pages)
        self.slots.release(slot)
        self._stop_reading(slot)
        sequence.slot = None

    def finish_window(self, slot: int) -> bool:
        """Releases a sequence that has reached its final position. True if it is back in the queue, to go on."""
        sequence = self.slots.running[slot]
        tokens = self.slots.tokens[slot, : self.slots.final[slot] + 1]
        drawn = len(tokens) - len(sequence.window.tokens)
        self.release(sequence)
        if sequence.later_windows:
            sequence.window = sequence.later_windows.pop(0)
        elif sequence.request.params.sliding_window and drawn < sequence.remaining:
            sequence.resume_from(tokens, keep=kept_length(self.context))
        else:
            return False
        self.queue.add(sequence)
        return True
