"""Runs the steps that only some requests need once at full size, before there are any requests.

On a GPU, their first use loads kernels and allocates about 100 MB, which would stall every stream or fail.
"""

import numpy as np

from model import limits
from model.backends.base import Backend
from model.backends.scores import ScoreQuery
from model.backends.staging import Staging
from model.backends.step import Capacity, Draws, Step, padded_vocab
from model.engine.constraints import bitmask_of
from model.engine.logits_processors.edits import LogitEdits
from model.engine.logprobs import StepLogprobs
from model.engine.planner import StepPlan
from model.engine.slots import Slots


def warm_up(backend: Backend, staging: Staging, capacity: Capacity, context: int) -> None:
    """Writes to the first page of the cache, which must not be in use. `staging` grows as far as it will need to."""
    table = Slots(1, context)
    table.alternatives[:] = limits.ALTERNATIVES
    one_row = np.zeros(1, np.int32)
    picks = np.zeros(capacity.picks, np.int32)
    draws = Draws.greedy(capacity.slots)
    draws.temperatures[0] = 1
    draws.top_ks[0] = 1
    draws.top_ps[0] = draws.min_ps[0] = draws.typical_ps[0] = 0.5
    step = Step(tokens=one_row, positions=one_row, slots=one_row, page_table=table.page_table, picks=picks, draws=draws)
    zeros = picks.astype(np.int64)
    plan = StepPlan(step, slots=zeros, positions=zeros, releases=zeros, speculative=False, windows_read=[])

    logits = backend.forward(step)
    boundaries = np.ones(padded_vocab(capacity.vocab_size), np.float32)
    staging.download(backend.score(ScoreQuery(picks, picks, boundaries, wants_details=True), staging.upload))
    logprobs = StepLogprobs(backend, plan, table)
    _edit_everything(LogitEdits(logits, staging), capacity, context)
    logprobs.complete(backend.draw(step), staging)
    staging.mark()
    staging.wait()


def _edit_everything(edits: LogitEdits, capacity: Capacity, context: int) -> None:
    """Every kind of edit, for a context's worth of tokens in every slot."""
    rows = np.arange(capacity.slots)
    tokens = np.tile(np.arange(min(context, capacity.vocab_size), dtype=np.int32), (capacity.slots, 1))
    edits.add(rows, tokens, np.zeros(tokens.shape, np.float32))
    edits.penalize(rows, tokens, np.ones(tokens.shape, np.float32))
    edits.allow_only(rows, [bitmask_of(slice(None), capacity.vocab_size)] * len(rows))
    edits.ban(rows, tokens[:, 0])
    edits.apply_bans()
