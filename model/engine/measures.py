"""The engine's part in requests that measure a text and draw nothing: scores, embeddings and classes.

Each prompt of such a request is one window. Its rows are measured from the one that predicts `Prompt.score_from`. Its
last token is only predicted, so a client that wants the last row of a text appends a token. When the window has been
read, the client gets an array of fp32 numbers as bytes, in which NaN means that the model's output was not finite:

- for a score, the `SCORE_COLUMNS` of each measured row;
- for "mean", the sum of the last norm's outputs over those rows.
"""

from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from model.backends.base import Backend
from model.backends.scores import LOWEST_LOGPROB, ScoreQuery
from model.backends.staging import Staging
from model.backends.step import Floats, padded_vocab
from model.engine.model_info import ModelInfo
from model.engine.planner import StepPlan
from model.engine.request import SCORE_COLUMNS
from model.engine.sequence import Sequence
from model.engine.slots import Slots

Runs = list[tuple[Sequence, slice]]  # each sequence's part of an array


class StepMeasures:
    """What one step has measured. It can be read once the device has caught up."""

    def __init__(self) -> None:
        self.scored: Runs = []
        self.scores: Floats  # [scored rows, columns]
        self.pooled: Runs = []
        self.outputs: Floats  # [the step's rows, width]: of the last norm
        self.checked: Runs = []
        self.first_logits: Floats  # [picks]

    def keep(self) -> None:
        """Adds it to what the sequences have so far."""
        for sequence, rows in self.scored:
            assert sequence.request.measure
            sequence.measured.append(self.scores[rows, SCORE_COLUMNS[sequence.request.measure]])
        for sequence, rows in self.pooled:
            # NumPy adds rows one after another, so the total does not depend on how the text was cut into steps.
            rows_so_far = np.concatenate([*sequence.measured, self.outputs[rows]], dtype=np.float64)
            with np.errstate(invalid="ignore"):
                sequence.measured = [rows_so_far.sum(0, keepdims=True)]
        for sequence, picks in self.checked:
            if not np.isfinite(self.first_logits[picks]).all():  # an overflow in the cache may show only there
                sequence.measured[0][:] = np.nan


def result_of(sequence: Sequence) -> bytes:
    return np.concatenate(sequence.measured, dtype=np.float32).tobytes()


class Measurer:
    def __init__(self, backend: Backend, table: Slots, model: ModelInfo, last_norm: nn.LayerNorm | None) -> None:
        """`last_norm` is the checkpoint's own, on the back end's device. A back end may have rescaled its copy."""
        self.backend = backend
        self.table = table
        self.model = model
        self.last_norm = last_norm

    @cached_property
    def boundaries(self) -> Floats:
        weights = np.zeros(padded_vocab(self.model.vocab_size), np.float32)
        weights[list(self.model.boundary_ids)] = 1
        return weights

    def wants_every_row(self) -> bool:
        return any(sequence.request.measure == "mean" for sequence in self.table.measured.values())

    def measure(self, plan: StepPlan, logits: Tensor, staging: Staging) -> StepMeasures:
        """Call it straight after the back end's `forward`."""
        measures = StepMeasures()
        runs = self._runs(plan.slots)
        if scored := [(sequence, picks) for sequence, picks in runs if sequence.request.measure != "mean"]:
            self._score(measures, plan, scored, staging)
        if plan.step.wants_residuals:
            self._pool(measures, plan, staging)
            measures.checked = [(sequence, picks) for sequence, picks in runs if sequence.request.measure == "mean"]
            measures.first_logits = staging.download(logits[:, 0].contiguous())
        return measures

    def _runs(self, slots: NDArray[np.integer]) -> Runs:
        """Where each measuring sequence stands in a list of slots, in which its entries are adjacent."""
        edges = [*np.flatnonzero(np.diff(slots, prepend=-1)).tolist(), len(slots)]
        sequences = map(self.table.measured.get, slots[edges[:-1]].tolist())
        return [(each, slice(*run)) for each, run in zip(sequences, pairwise(edges), strict=True) if each]

    def _score(self, measures: StepMeasures, plan: StepPlan, runs: Runs, staging: Staging) -> None:
        picks: list[int] = []
        for sequence, run in runs:
            measures.scored.append((sequence, slice(len(picks), len(picks) + run.stop - run.start)))
            picks += range(run.start, run.stop)
        indices = np.array(picks, np.int32)
        wanted = {sequence.request.measure for sequence, _ in runs}
        query = ScoreQuery(
            picks=indices,
            targets=self.table.tokens[plan.slots[indices], plan.positions[indices]],
            boundaries=self.boundaries if "boundaries" in wanted else None,
            wants_details="details" in wanted,
        )
        measures.scores = staging.download(self.backend.score(query, staging.upload).clamp(min=LOWEST_LOGPROB))

    def _pool(self, measures: StepMeasures, plan: StepPlan, staging: Staging) -> None:
        assert self.last_norm
        step = plan.step
        for sequence, rows in self._runs(step.slots):
            first = rows.start + max(sequence.context_length - int(step.positions[rows.start]), 0)
            if sequence.request.measure == "mean" and first < rows.stop:
                measures.pooled.append((sequence, slice(first, rows.stop)))
        if measures.pooled:
            measures.outputs = staging.download(self.last_norm(self.backend.residuals(step)))
