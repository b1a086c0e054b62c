"""The engine's loop body: plan a step, run it on the back end, and sort its results by who asked for them."""

import sys
import time
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from model.backends.base import Backend
from model.backends.staging import Staging
from model.backends.step import PAGE, Ints
from model.engine import stats as metrics
from model.engine.beams import BeamSearches, Candidates
from model.engine.grammar_compiler import GrammarCompiler
from model.engine.logits_processors import LogitsProcessors
from model.engine.logprobs import StepLogprobs
from model.engine.measures import Measurer, StepMeasures, result_of
from model.engine.model_info import ModelInfo
from model.engine.planner import Planner, StepPlan, StepResult
from model.engine.request import Ending, Request, StepOutput
from model.engine.scheduler import Scheduler
from model.engine.sequence import Sequence, sequences_of
from model.engine.stats import Stats


class PendingStep(NamedTuple):
    """A step whose results are on their way to the host. They can be read after `staging.wait()`."""

    plan: StepPlan
    drawn: Ints
    logprobs: StepLogprobs | None
    measures: StepMeasures | None
    candidates: list[Candidates]
    staging: Staging


class Engine:
    """A *client* is whoever submits requests, such as an HTTP worker. It numbers its own sequences.

    Use an engine from one thread.
    """

    def __init__(
        self,
        model: ModelInfo,
        backend: Backend,
        scheduler: Scheduler,
        stats: Stats | None = None,
        last_norm: nn.LayerNorm | None = None,
    ) -> None:
        self.model = model
        self.backend = backend
        self.scheduler = scheduler
        self.slots = scheduler.slots
        self.planner = Planner(scheduler, model.end_ids, backend.spare_rows, backend.fixed_cost_rows)
        self.processors = LogitsProcessors(self.slots, model)
        self.measurer = Measurer(backend, self.slots, model, last_norm)
        self.beams = BeamSearches(scheduler, model)
        self.compiler = GrammarCompiler(model)
        self.stats = stats or Stats(metrics.ENGINE_METRICS)
        self.stats.set(metrics.CACHE_TOKENS, scheduler.capacity.pages * PAGE)
        self.sequences: dict[tuple[int, int], Sequence] = {}  # waiting or running, by client and id
        self.outputs: defaultdict[int, StepOutput] = defaultdict(StepOutput)  # by client
        self.stagings = [Staging(backend.device), Staging(backend.device)]  # steps use them in turn
        self.pending: PendingStep | None = None
        self.settled_at = 0.0

    @property
    def busy(self) -> bool:
        return bool(self.sequences or self.pending or self.outputs or self.compiler.waiting or self.beams.rounds)

    def submit(self, client: int, request: Request, max_queue: int = sys.maxsize) -> None:
        if len(self.scheduler.queue) + len(self.compiler.waiting) >= max_queue:
            self.outputs[client].refused.append(request.id)
        elif request.grammar:
            self.compiler.add(client, request)
        else:
            self._enqueue(client, request)

    def _enqueue(self, client: int, request: Request, compiled_grammar: Any = None) -> None:
        context = self.model.context
        for sequence in sequences_of(client, request, context):
            tokens, score_from = sequence.window
            sequence.compiled_grammar = compiled_grammar
            if not score_from and sequence.final_position(context) < len(tokens):  # nothing to score or to draw
                self.outputs[client].endings.append((sequence.id, "length"))
            elif request.params.num_beams == 1:
                self.sequences[client, sequence.id] = sequence
                self.scheduler.queue.add(sequence)
            elif sequence.leader is None:  # one search finds all of a prompt's choices
                self.beams.start(sequence)

    def _enqueue_compiled(self) -> None:
        is_idle = not (self.sequences or self.pending or self.beams.rounds)
        for client, request, compiled in self.compiler.take_ready(may_wait=is_idle):
            if isinstance(compiled, str):
                self.outputs[client].errors.append((request.id, compiled))
            else:
                self._enqueue(client, request, compiled)

    def cancel(self, client: int, ids: list[int] | None = None) -> None:
        """Without ids, all of the client's sequences. Some may have ended already."""
        if ids is None:
            ids = [id for whose, id in (*self.sequences, *self.compiler.waiting, *self.beams.rounds) if whose == client]
        for id in ids:
            if sequence := self.sequences.pop((client, id), None):
                self.scheduler.release(sequence)
            else:
                self.compiler.cancel((client, id))
                self.beams.cancel((client, id))
        self._publish_load()

    def step(self) -> dict[int, StepOutput]:
        """Runs one step, and returns each client's output.

        On an overlapped back end that is the output of the step before: the host plans a step, and hands on the
        previous one's tokens, while the device computes.
        """
        started = time.monotonic()
        if self.compiler.waiting:
            self._enqueue_compiled()
        self._admit()
        if plan := self.planner.plan():
            self.stats.set(metrics.CURRENT_STEP, len(plan.step.tokens))
            self.stats.observe(metrics.STEP_TOKENS, len(plan.step.tokens))
            launched = self._launch(plan)
        else:
            launched = None
        self._settle()
        self.pending = launched
        if not self.backend.overlapped:
            self._settle()
        self._publish_load()
        self.stats.set(metrics.CURRENT_STEP, 0)
        self.stats.observe(metrics.STEP_TIME, time.monotonic() - started)
        outputs = self.outputs
        self.outputs = defaultdict(StepOutput)
        return outputs

    def rest(self) -> None:
        """Gives memory back to the system. Call it when the engine has been idle for a while."""
        self.backend.rest(self.scheduler.pages.free)

    def _admit(self) -> None:
        for sequence, slot, reused, copy in self.scheduler.admit():
            if copy:
                self.backend.copy_page(copy.source, copy.target)
            self.processors.start(slot, sequence)
            if sequence.is_beam:
                self.beams.keep_past(sequence)
            if sequence.admitted_at is None:
                sequence.admitted_at = time.monotonic()
                self.stats.observe(metrics.QUEUE_TIME, sequence.admitted_at - sequence.queued_at)
                self.stats.add(metrics.PREFIX_QUERIES, len(sequence.window.tokens))
                self.stats.add(metrics.PREFIX_HITS, reused)

    def _launch(self, plan: StepPlan) -> PendingStep:
        step = plan.step
        self.stagings.reverse()
        staging = self.stagings[0]
        logprobs = None
        measures = None
        candidates = []
        drawn: torch.Tensor | Ints
        if step.draws and not self.slots.needs_logits:
            drawn = self.backend.forward_and_draw(step)
        else:
            step.wants_residuals = self.measurer.wants_every_row()
            logits = self.backend.forward(step)
            if self.slots.measured:
                measures = self.measurer.measure(plan, logits, staging)
            # The beams go first, because the next call of `backend.logprobs` may overwrite the last one's result.
            beam_picks = self.beams.to_logprobs(plan, logits, self.backend, staging) if self.slots.beams else []
            if StepLogprobs.are_wanted(plan, self.slots):
                logprobs = StepLogprobs(self.backend, plan, self.slots)
            if step.draws and self.slots.edited:
                self._settle()  # the processors need the previous step's tokens
                self.processors.apply(logits, plan, staging)
            if beam_picks:
                candidates = self.beams.find_candidates(plan, beam_picks, logits, staging)
            drawn = self.backend.draw(step) if step.draws else logits.new_empty(0, dtype=torch.int32)
            if logprobs:
                logprobs.complete(drawn, staging)
        on_host = drawn if isinstance(drawn, np.ndarray) else staging.download(drawn)
        staging.mark()
        return PendingStep(plan, on_host, logprobs, measures, candidates, staging)

    def _settle(self) -> None:
        """Waits for the pending step, if there is one, and takes its results."""
        if self.pending is None:
            return
        plan, drawn, logprobs, measures, candidates, staging = self.pending
        self.pending = None
        staging.wait()
        is_edited = bool(self.slots.edited)  # settling releases the sequences that end
        constrained = [self.slots.running[slot] for slot in self.slots.constrained]
        beam_slots = list(self.slots.beams)
        result = self.planner.settle(plan, drawn, logprobs.broken_picks() if logprobs else ())
        if beam_slots:
            result = self.beams.settle(result, beam_slots, candidates, self.outputs)
        if is_edited:
            self.processors.update(result.slots, result.tokens, plan.speculative)
        if constrained:
            result = result._replace(endings=self._end_complete_texts(constrained, dict(result.endings)))
        self._output_tokens(result)
        if logprobs:
            self._output_logprobs(plan, result, logprobs)
        if measures:
            measures.keep()
        for sequence, ending in result.endings:
            del self.sequences[sequence.client, sequence.id]
            if sequence.request.measure:
                self.outputs[sequence.client].measured.append((sequence.id, result_of(sequence)))
            else:
                self.outputs[sequence.client].endings.append((sequence.id, ending))
        self._time_tokens(plan, len(result.tokens))

    def _end_complete_texts(
        self, sequences: list[Sequence], endings: dict[Sequence, Ending]
    ) -> list[tuple[Sequence, Ending]]:
        """Adds to `endings` the sequences whose grammars allow nothing more, and fails those that are stuck."""
        for sequence in sequences:
            constraint = sequence.constraint
            if not (constraint and (constraint.done or constraint.error)) or endings.get(sequence) == "eos":
                continue
            if sequence not in endings:
                self.scheduler.release(sequence)
            if constraint.error:
                endings.pop(sequence, None)
                del self.sequences[sequence.client, sequence.id]
                self.outputs[sequence.client].errors.append((sequence.id, constraint.error))
            else:
                endings[sequence] = "complete"
        return list(endings.items())

    def _output_tokens(self, result: StepResult) -> None:
        clients = self.slots.clients[result.slots]
        ids = self.slots.ids[result.slots]
        distinct = set(clients.tolist())
        for client in distinct:
            theirs = clients == client if len(distinct) > 1 else slice(None)
            output = self.outputs[client]
            output.ids += ids[theirs].tolist()
            output.tokens += result.tokens[theirs].tolist()

    def _output_logprobs(self, plan: StepPlan, result: StepResult, logprobs: StepLogprobs) -> None:
        by_pick = logprobs.by_pick()
        picks = np.intersect1d(result.picks, logprobs.picks, assume_unique=True)
        clients = self.slots.clients[plan.slots[picks]].tolist()
        ids = self.slots.ids[plan.slots[picks]].tolist()
        draws = len(plan.step.draws)
        for pick, client, id in zip(picks.tolist(), clients, ids, strict=True):
            output = self.outputs[client]
            entries = output.logprobs if pick < draws else output.prompt_logprobs
            entries.append((id, by_pick[pick]))

    def _time_tokens(self, plan: StepPlan, tokens: int) -> None:
        now = time.monotonic()
        for sequence in plan.windows_read:
            if sequence.admitted_at and not sequence.generated and not sequence.later_windows:
                self.stats.observe(metrics.PREFILL_TIME, now - sequence.admitted_at)
        if (following := tokens - len(plan.windows_read)) > 0:  # those that follow a token of the step before
            streams = len(set(plan.slots.tolist())) if plan.speculative else following
            self.stats.observe(metrics.TOKEN_GAP, (now - self.settled_at) * streams / following, times=following)
        self.settled_at = now

    def _publish_load(self) -> None:
        scheduler = self.scheduler
        self.stats.set(metrics.WAITING, len(scheduler.queue))
        self.stats.set(metrics.RUNNING, len(self.slots.running))
        self.stats.set(metrics.CACHE_USE, scheduler.pages.held / scheduler.pages.count)
        self.stats.set(metrics.PREEMPTIONS, scheduler.preemptions)
