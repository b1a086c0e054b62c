"""The options that change logits before the draw. To add one, write a `LogitsProcessor` and list it here.

Each processor keeps a state for each slot, which every new token updates. It edits all its rows of a step with a few
array operations. A step in which no sequence has such an option never comes here.
"""

from collections.abc import Iterator

import numpy as np
from torch import Tensor

from model.backends.staging import Staging
from model.backends.step import Ints
from model.engine.logits_processors.allowed import AllowedTokens, Grammar, TokenHealing
from model.engine.logits_processors.bans import BadWords, MinTokens, NoRepeatNgram
from model.engine.logits_processors.base import LogitsProcessor
from model.engine.logits_processors.edits import LogitEdits
from model.engine.logits_processors.penalties import LogitBias, OutputPenalties, RepetitionPenalty
from model.engine.model_info import ModelInfo
from model.engine.planner import StepPlan
from model.engine.sequence import Sequence
from model.engine.slots import Indices, Slots

# In the order in which transformers applies them.
PROCESSORS: list[type[LogitsProcessor]] = [
    LogitBias,
    RepetitionPenalty,
    OutputPenalties,
    NoRepeatNgram,
    BadWords,
    MinTokens,
    AllowedTokens,
    TokenHealing,
    Grammar,
]


def _rounds(slots: Indices, speculative: bool) -> list[Indices]:
    """Splits a step's draws so that a slot comes once in each round: its first draw, then that after each guess."""
    rows = np.arange(len(slots))
    if not speculative:
        return [rows]
    depths = rows - slots.searchsorted(slots)  # the slots are in order
    return [rows[depths == depth] for depth in range(depths.max(initial=0) + 1)]


class LogitsProcessors:
    """All the processors of one engine. It keeps `Slots.edited` up to date."""

    def __init__(self, table: Slots, model: ModelInfo) -> None:
        self.table = table
        self.processors = [kind(len(table.tokens), model) for kind in PROCESSORS]
        self.active = np.zeros((len(PROCESSORS), len(table.tokens)), np.bool_)  # [processors, slots]

    def start(self, slot: int, sequence: Sequence) -> None:
        wanted = [processor.start(slot, sequence) for processor in self.processors]
        self.active[:, slot] = wanted
        if any(wanted):
            self.table.edited.add(slot)

    def update(self, slots: Indices, tokens: Ints, speculative: bool) -> None:
        """Tells the processors of a step's new tokens, and retires those that have nothing left to do."""
        for rows in _rounds(slots, speculative):
            for number, own in self._at_work(slots, rows):
                processor = self.processors[number]
                processor.append(slots[own], tokens[own])
                if len(retired := processor.finished(slots[own])):
                    self.active[number, retired] = False
                    self.table.edited.difference_update(retired[~self.active[:, retired].any(0)].tolist())

    def apply(self, logits: Tensor, plan: StepPlan, staging: Staging) -> None:
        """A row after a guess is edited as if the guess had been drawn. Afterwards the guesses are taken back."""
        slots = plan.slots[: len(plan.step.draws)]
        guesses = plan.step.tokens  # in a speculative step, every row is a draw
        edits = LogitEdits(logits, staging)
        appended = []
        for depth, rows in enumerate(_rounds(slots, plan.speculative)):
            for number, own in self._at_work(slots, rows):
                processor = self.processors[number]
                if depth:
                    processor.append(slots[own], guesses[own])
                    appended.append((processor, own))
                processor.apply(edits, own, slots[own])
        edits.apply_bans()
        for processor, own in reversed(appended):
            processor.retract(slots[own], guesses[own])

    def _at_work(self, slots: Indices, rows: Indices) -> Iterator[tuple[int, Indices]]:
        """The number of each processor that any of the rows uses, with those rows."""
        used = self.active.take(slots[rows], axis=1)
        for number in np.flatnonzero(used.any(1)).tolist():
            yield number, rows[used[number]]
