"""Beam search, which gives the sequences that transformers gives.

It stands above the scheduler. In each round every beam is a sequence that asks for the likeliest next tokens, and ends.
The prefix cache holds the beams' past, so that each computes only its newest token.
"""

import time
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from model.backends.base import Backend
from model.backends.staging import Staging
from model.backends.step import pages_for
from model.engine.logprobs import top_tokens
from model.engine.model_info import ModelInfo
from model.engine.planner import StepPlan, StepResult
from model.engine.request import Ending, StepOutput
from model.engine.scheduler import Scheduler
from model.engine.sequence import Sequence, Window


class Beam(NamedTuple):
    score: float  # the sum of its log-probabilities; once it has finished, divided by the length penalty
    tokens: list[int]  # after the prompt


class BeamSearch:
    """The search for one prompt. It handles only numbers."""

    def __init__(self, first: Sequence, model: ModelInfo) -> None:
        """`first` is the sequence that sampling would run for the prompt's first choice."""
        self.first = first
        self.params = params = first.request.params
        self.end_ids = {*(() if params.ignore_eos else model.end_ids), *params.stop_token_ids}
        self.most_tokens = min(params.max_tokens, model.context - len(first.window.tokens))
        # Enough for `num_beams` to go on even if every beam's likeliest tokens all end the text.
        self.candidates = min(max(2, 1 + len(self.end_ids)) * params.num_beams, model.vocab_size)
        self.running = [Beam(0.0, [])]
        self.finished: list[Beam] = []  # the best first
        self.kept_pages = 0  # that the prefix cache has made room for

    def advance(self, tokens: NDArray[np.int64], logprobs: NDArray[np.float32]) -> None:
        """Takes each running beam's likeliest next tokens, [beams, candidates]. At the end no beam is left running."""
        width = self.params.num_beams
        scores = logprobs + np.array([beam.score for beam in self.running], np.float32)[:, None]
        best = np.argsort(-scores, axis=None, kind="stable")[: self.candidates]
        length = len(self.running[0].tokens) + 1
        running = []
        for rank, (parent, column) in enumerate(zip(*np.unravel_index(best, scores.shape), strict=True)):
            beam = Beam(float(scores[parent, column]), [*self.running[parent].tokens, int(tokens[parent, column])])
            if beam.score == -np.inf:
                break
            if beam.tokens[-1] not in self.end_ids and length < self.most_tokens:
                running.append(beam)
            elif rank < width:
                self.finished.append(beam._replace(score=beam.score / length**self.params.length_penalty))
        self.finished = sorted(self.finished, key=lambda beam: -beam.score)[:width]
        self.running = running[:width] if running and self._may_improve(running[0]) else []

    def _may_improve(self, best: Beam) -> bool:
        params = self.params
        if len(self.finished) < params.num_beams:
            return True
        if params.early_stopping is True:
            return False
        hopes_for_length = params.early_stopping == "never" and params.length_penalty > 0
        length = self.most_tokens if hopes_for_length else len(best.tokens)
        return bool(best.score / length**params.length_penalty > self.finished[-1].score)


class Round:
    """The sequences that a search is waiting for, and what each has found."""

    def __init__(self, search: BeamSearch) -> None:
        self.search = search
        first = search.first
        self.sequences = [
            Sequence(
                client=first.client,
                id=first.id,
                request=first.request,
                window=Window(np.concatenate([first.window.tokens, np.array(beam.tokens, np.int32)])),
                later_windows=[],
                healed=[],
                key=0,
                leader=None,
                work=first.work,
                queued_at=first.queued_at,
                admitted_at=time.monotonic() if beam.tokens else None,
                generated=len(beam.tokens),
                is_beam=True,
            )
            for beam in search.running
        ]
        self.open = set(self.sequences)
        self.tokens = np.zeros((len(self.sequences), search.candidates), np.int64)
        self.logprobs = np.zeros(self.tokens.shape, np.float32)


class Candidates(NamedTuple):
    """The likeliest tokens of some beams of one step. They can be read once the device has caught up."""

    sequences: list[Sequence]
    tokens: NDArray[np.int64]
    logprobs: NDArray[np.float32]


class BeamSearches:
    """All the searches of one engine."""

    def __init__(self, scheduler: Scheduler, model: ModelInfo) -> None:
        self.scheduler = scheduler
        self.model = model
        self.rounds: dict[tuple[int, int], Round] = {}  # by the client and the id of the first choice

    def start(self, first: Sequence) -> None:
        round = self.rounds[first.client, first.id] = Round(BeamSearch(first, self.model))
        self.scheduler.queue.add(round.sequences[0])

    def cancel(self, key: tuple[int, int]) -> None:
        if round := self.rounds.pop(key, None):
            for sequence in round.open:
                self.scheduler.release(sequence)
            self.scheduler.pages.keep_more(-round.search.kept_pages)

    def to_logprobs(self, plan: StepPlan, logits: Tensor, backend: Backend, staging: Staging) -> list[int]:
        """Replaces the beams' logits by log-probabilities, which is what transformers edits. Returns those picks."""
        beams = self.scheduler.slots.beams
        picks = [pick for pick, slot in enumerate(plan.slots[: len(plan.step.draws)].tolist()) if slot in beams]
        if picks:
            logits.index_copy_(0, staging.upload(np.array(picks)), backend.logprobs(np.array(picks, np.int32)))
        return picks

    def find_candidates(self, plan: StepPlan, picks: list[int], logits: Tensor, staging: Staging) -> list[Candidates]:
        """Searches of one width go together: the order of ties depends on the count that is asked for."""
        by_count: defaultdict[int, dict[int, Sequence]] = defaultdict(dict)
        for pick in picks:
            if sequence := self.scheduler.slots.beams.get(int(plan.slots[pick])):
                by_count[self.rounds[sequence.client, sequence.id].search.candidates][pick] = sequence
        found = []
        for count, sequences in by_count.items():
            logprobs, tokens = top_tokens(logits.index_select(0, staging.upload(np.array(list(sequences)))), count)
            found.append(Candidates(list(sequences.values()), staging.download(tokens), staging.download(logprobs)))
        return found

    def keep_past(self, sequence: Sequence) -> None:
        """Call it when a beam is admitted. From its search's first, the prefix cache has room for all that it needs."""
        search = self.rounds[sequence.client, sequence.id].search
        if not search.kept_pages:
            for_each_beam = pages_for(search.most_tokens) + 2
            search.kept_pages = pages_for(len(search.first.window.tokens)) + search.params.num_beams * for_each_beam
            self.scheduler.pages.keep_more(search.kept_pages)

    def settle(
        self, result: StepResult, slots: list[int], found: list[Candidates], outputs: defaultdict[int, StepOutput]
    ) -> StepResult:
        """Takes what the beams in these slots have found. Returns the step's result without them."""
        self._take_candidates(found)
        self._end_beams([ended for ended in result.endings if ended[0].is_beam], outputs)
        others = ~np.isin(result.slots, slots)
        endings = [ended for ended in result.endings if not ended[0].is_beam]
        return StepResult(result.picks, result.slots[others], result.tokens[others], endings)

    def _take_candidates(self, found: list[Candidates]) -> None:
        for sequences, tokens, logprobs in found:
            for row, sequence in enumerate(sequences):
                round = self.rounds.get((sequence.client, sequence.id))
                if round and sequence in round.open:
                    beam = round.sequences.index(sequence)
                    round.tokens[beam] = tokens[row]
                    round.logprobs[beam] = logprobs[row]

    def _end_beams(self, endings: list[tuple[Sequence, Ending]], outputs: defaultdict[int, StepOutput]) -> None:
        """Starts the next round of each search whose beams have all ended, or puts out its results."""
        for sequence, _ in endings:
            self.rounds[sequence.client, sequence.id].open.remove(sequence)
        for sequence, ending in endings:
            key = (sequence.client, sequence.id)
            if ending == "not_finite" and key in self.rounds:
                self.cancel(key)
                outputs[sequence.client].endings.append((sequence.id, ending))
        for key in dict.fromkeys((sequence.client, sequence.id) for sequence, _ in endings):
            if (round := self.rounds.get(key)) and not round.open:
                round.search.advance(round.tokens, round.logprobs)
                if round.search.running:
                    self.rounds[key] = Round(round.search)
                    for sequence in reversed(self.rounds[key].sequences):  # ahead of its request's other prompts
                        self.scheduler.queue.add(sequence, first_of_request=True)
                else:
                    self.cancel(key)
                    self._put_out(round.search, outputs[key[0]])

    def _put_out(self, search: BeamSearch, output: StepOutput) -> None:
        """If bans have left fewer than `n` texts, the rest are empty."""
        for choice in range(search.params.n):
            id = search.first.id + choice
            tokens = search.finished[choice].tokens if choice < len(search.finished) else []
            output.ids += [id] * len(tokens)
            output.tokens += tokens
            is_eos = bool(tokens) and tokens[-1] in self.model.end_ids and not search.params.ignore_eos
            output.endings.append((id, "eos" if is_eos else "length"))
