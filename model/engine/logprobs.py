"""Log-probabilities for the picks that want them, from the logits as the model gave them."""

import numpy as np
import torch
from torch import Tensor

from model import limits
from model.backends.base import Backend
from model.backends.scores import LOWEST_LOGPROB
from model.backends.staging import Staging
from model.engine.planner import StepPlan
from model.engine.request import Logprobs
from model.engine.slots import NOT_SCORED, Slots

GROUP = 64


def top_tokens(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As `values.topk(count)`, several times faster: the best tokens all lie in the groups with the best peaks."""
    whole = values.shape[1] // GROUP * GROUP
    if not 0 < count * GROUP < whole:
        return values.topk(count)
    groups = values[:, :whole].view(len(values), -1, GROUP).amax(2).topk(count).indices  # [rows, count]
    members = (groups[:, :, None] * GROUP + torch.arange(GROUP, device=values.device)).flatten(1)
    rest = torch.arange(whole, values.shape[1], device=values.device).expand(len(values), -1)
    candidates = torch.cat([members, rest], 1)
    best = values.gather(1, candidates).topk(count)
    return best.values, candidates.gather(1, best.indices)


class StepLogprobs:
    """Made before the logits are edited, completed after the draw, and read once the device has caught up."""

    def __init__(self, backend: Backend, plan: StepPlan, table: Slots) -> None:
        alternatives = table.alternatives[plan.slots]
        self.picks = np.flatnonzero(alternatives != NOT_SCORED).astype(np.int32)
        self.alternatives = alternatives[self.picks]
        draws = len(plan.step.draws)
        self.prompt_tokens = table.tokens[plan.slots[draws:], plan.positions[draws:]]  # what the other picks predict
        self.logprobs = backend.logprobs(self.picks)

    @staticmethod
    def are_wanted(plan: StepPlan, table: Slots) -> bool:
        return bool(table.scored) and bool((table.alternatives[plan.slots] != NOT_SCORED).any())

    def complete(self, drawn: Tensor, staging: Staging) -> None:
        tokens = torch.cat([drawn.clamp(min=0), staging.upload(self.prompt_tokens)])  # NOT_FINITE is negative
        scored_tokens = tokens.index_select(0, staging.upload(self.picks))
        chosen = self.logprobs.gather(1, scored_tokens[:, None].long())[:, 0]
        # Always the same count, because the order of ties depends on it, and must not depend on the other rows.
        count = min(limits.ALTERNATIVES, self.logprobs.shape[1]) if self.alternatives.any() else 0
        top_logprobs, top_ids = top_tokens(self.logprobs, count)
        self.chosen = staging.download(chosen.clamp(min=LOWEST_LOGPROB))
        self.top_ids = staging.download(top_ids)
        self.top_logprobs = staging.download(top_logprobs.clamp(min=LOWEST_LOGPROB))
        del self.logprobs

    def broken_picks(self) -> list[int]:
        """Those whose logits were not finite."""
        picks: list[int] = self.picks[~np.isfinite(self.chosen)].tolist()
        return picks

    def by_pick(self) -> dict[int, Logprobs]:
        most = self.alternatives.max()
        rows = zip(
            self.picks.tolist(),
            self.alternatives.tolist(),
            self.chosen.tolist(),
            self.top_ids[:, :most].tolist(),
            self.top_logprobs[:, :most].tolist(),
            strict=True,
        )
        return {pick: Logprobs(chosen, ids[:count], top[:count]) for pick, count, chosen, ids, top in rows}
