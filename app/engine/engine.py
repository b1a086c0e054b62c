"""The loop's body: plan a step, run it on the back end, and sort its results by who asked for them."""

import time
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from app import metrics
from app.engine.edits import Bans, Row, edit_logits
from app.engine.messages import Submit, Update
from app.engine.scheduler import Plan, Scheduler
from app.engine.scores import Scores
from app.engine.sequence import Sequence, sequences_of
from model.backends.base import Backend
from model.backends.step import PAGE
from model.tokenizers.tokenizer import Vocabulary


class Flight(NamedTuple):
    """A step whose results are on their way to the host."""

    plan: Plan
    drawn: Tensor
    scores: Scores | None
    landed: torch.Event | None


class Engine:
    """An *owner* is whoever submits requests, such as an HTTP worker. It numbers its own sequences."""

    def __init__(
        self,
        backend: Backend,
        scheduler: Scheduler,
        max_queue: int,
        ledger: metrics.Ledger,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        self.backend, self.scheduler, self.max_queue, self.ledger = backend, scheduler, max_queue, ledger
        self.bans = Bans(vocabulary, scheduler.capacity.vocab_size)
        self.sequences: dict[tuple[int, int], Sequence] = {}  # waiting or running, by owner and id
        self.updates: defaultdict[int, Update] = defaultdict(Update)
        self.flight: Flight | None = None
        ledger.set(metrics.CACHE_TOKENS, scheduler.capacity.pages * PAGE)

    @property
    def busy(self) -> bool:
        return bool(self.sequences or self.flight or self.updates)

    def submit(self, owner: int, request: Submit) -> None:
        if len(self.scheduler.queue) >= self.max_queue:
            self.updates[owner].refused.append(request.id)
            return
        for sequence in sequences_of(owner, request):
            if sequence.score_from or (sequence.remaining and len(sequence.prompt) < self.scheduler.context):
                self.sequences[owner, sequence.id] = sequence
                self.scheduler.queue.add(sequence)
            else:  # nothing to score, and nothing to draw
                self.updates[owner].endings.append((sequence.id, "length"))

    def cancel(self, owner: int, ids: list[int] | None = None) -> None:
        """Without ids, all of the owner's. Some may have ended already."""
        for id in [id for whose, id in self.sequences if whose == owner] if ids is None else ids:
            if sequence := self.sequences.pop((owner, id), None):
                self.scheduler.release(sequence)
        self._publish_load()

    def advance(self) -> dict[int, Update]:
        """Runs one step. Returns the news for each owner: on an overlapped back end, that of the step before.

        There the host plans this step, and hands on the last one's tokens, while the device computes.
        """
        self._admit()
        plan = self.scheduler.plan()
        self._publish_load()
        logits = self.backend.forward(plan.step) if plan else None
        self._settle()  # penalties need the tokens that this brings
        if plan and logits is not None:
            self.flight = self._draw(plan, logits)
            self.ledger.observe(metrics.STEP_TOKENS, len(plan.step.tokens))
        if not self.backend.overlapped:
            self._settle()
        updates, self.updates = self.updates, defaultdict(Update)
        return updates

    def _admit(self) -> None:
        for sequence, reused, copy in self.scheduler.admit():
            if copy:
                self.backend.copy_page(*copy)
            if not sequence.dropped:
                self.ledger.observe(metrics.QUEUE_TIME, time.monotonic() - sequence.queued_at)
            self.ledger.add(metrics.PREFIX_QUERIES, len(sequence.prompt))
            self.ledger.add(metrics.PREFIX_HITS, reused)

    def _draw(self, plan: Plan, logits: Tensor) -> Flight:
        scheduler, draws = self.scheduler, len(plan.step.draws)
        scores = self._scores(plan) if scheduler.special else None
        if scheduler.special and (rows := self._edited_rows(plan)):
            edit_logits(logits, rows, self.bans)
        drawn = self.backend.draw(plan.step) if draws else logits.new_empty(0, dtype=torch.int32)
        if scores:
            scores.complete(drawn)
        drawn = drawn.to("cpu", non_blocking=True, copy=True)
        landed = None if logits.is_cpu else torch.Event(logits.device)
        if landed:
            landed.record()
        return Flight(plan, drawn, scores, landed)

    def _scores(self, plan: Plan) -> Scores | None:
        scheduler, draws = self.scheduler, len(plan.step.draws)
        alternatives = scheduler.logprobs[plan.slots]
        alternatives[draws:] = scheduler.prompt_logprobs[plan.slots[draws:]]
        if not (alternatives >= 0).any():
            return None
        return Scores(self.backend, alternatives, scheduler.tokens[plan.slots[draws:], plan.positions[draws:]])

    def _edited_rows(self, plan: Plan) -> list[Row]:
        scheduler, rows = self.scheduler, []
        for pick in np.flatnonzero(scheduler.edited[plan.slots[: len(plan.step.draws)]]).tolist():
            slot = int(plan.slots[pick])
            if sequence := scheduler.running.get(slot):  # unless the step before has just ended it
                rows.append(Row(pick, sequence, scheduler.tokens[slot, : plan.positions[pick]]))
        return rows

    def _settle(self) -> None:
        if self.flight is None:
            return
        (plan, drawn, scores, landed), self.flight = self.flight, None
        if landed:
            landed.synchronize()
        outcome = self.scheduler.settle(plan, drawn.numpy())
        owners, ids = outcome.owners[: len(outcome.tokens)], outcome.ids[: len(outcome.tokens)]
        for owner in set(owners.tolist()):
            theirs = owners == owner
            self.updates[owner].ids += ids[theirs].tolist()
            self.updates[owner].tokens += outcome.tokens[theirs].tolist()
        if scores:
            score_of = dict(scores)
            for pick, owner, id in zip(*(part.tolist() for part in outcome[:3]), strict=True):
                if pick in score_of:
                    update = self.updates[owner]
                    (update.scores if pick < len(drawn) else update.prompt_scores).append((id, score_of[pick]))
        for sequence, ending in outcome.endings:
            del self.sequences[sequence.owner, sequence.id]
            self.updates[sequence.owner].endings.append((sequence.id, ending))
        if outcome.endings:
            self._publish_load()

    def _publish_load(self) -> None:
        self.ledger.set(metrics.WAITING, len(self.scheduler.queue))
        self.ledger.set(metrics.RUNNING, len(self.scheduler.running))
        self.ledger.set(metrics.CACHE_USE, self.scheduler.pages.held / self.scheduler.pages.count)

    def rest(self) -> None:
        self.backend.rest(self.scheduler.pages.free)
