"""Log-probabilities for the picks that want them, from the logits as the model gave them."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from app import limits
from app.engine.edits import to_device
from app.engine.messages import Score
from model.backends.base import Backend
from model.backends.step import Ints

GROUP = 64
FLOOR = -9999.0  # JSON has no -Infinity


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


class Scores:
    """Made before options change the logits, completed after the draw, and read once the device has caught up."""

    def __init__(self, backend: Backend, alternatives: Ints, prompt_tokens: Ints) -> None:
        """`alternatives` has a count for each pick, or -1 for no score. The last picks predict `prompt_tokens`."""
        self.picks = np.flatnonzero(alternatives >= 0).astype(np.int32)
        self.alternatives, self.prompt_tokens = alternatives[self.picks], prompt_tokens
        self.logprobs = backend.logprobs(self.picks)

    def complete(self, drawn: Tensor) -> None:
        logprobs = self.logprobs
        tokens = torch.cat([drawn, to_device(self.prompt_tokens, logprobs)])
        chosen = logprobs.gather(1, tokens[to_device(self.picks, logprobs), None].long())[:, 0]
        # Always the same count, because the order of ties depends on it, and must not depend on the other rows.
        count = min(limits.ALTERNATIVES, logprobs.shape[1]) if self.alternatives.any() else 0
        top_logprobs, top_ids = top_tokens(logprobs, count)
        columns = chosen.clamp(min=FLOOR), top_ids, top_logprobs.clamp(min=FLOOR)
        self.columns = [column.to("cpu", non_blocking=True) for column in columns]
        del self.logprobs

    def __iter__(self) -> Iterator[tuple[int, Score]]:
        """Each scored pick, with its score."""
        columns = [self.picks.tolist(), self.alternatives.tolist(), *(column.tolist() for column in self.columns)]
        for pick, count, logprob, top_ids, top_logprobs in zip(*columns, strict=True):
            yield pick, Score(logprob, top_ids[:count], top_logprobs[:count])
