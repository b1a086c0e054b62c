"""Reduces rows of logits to the few numbers that scoring a text needs, so that only those leave the device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from model.backends.step import Column, Ints, padded_vocab

Upload = Callable[[NDArray[Any]], Tensor]

TILE_ROWS = {"cpu": 8, "cuda": 128, "mps": 32}  # by device
LOWEST_LOGPROB = -9999.0  # JSON has no -Infinity


class ScoreQuery(NamedTuple):
    picks: Ints  # which rows of the logits
    targets: Ints  # for each of them, the token that comes next
    boundaries: NDArray[np.float32] | None  # [padded vocabulary]: 1 for a boundary token, else 0. None if not wanted
    wants_details: bool  # the entropy and the rank


def scores_from_logprobs(logprobs: Tensor, query: ScoreQuery, upload: Upload) -> Tensor:
    """[picks, columns] from log-probabilities [picks, vocab_size], in plain PyTorch.

    The order of PyTorch's sums follows the shape and the alignment, so they are taken over tiles of one fixed shape.
    """
    count, vocab_size = logprobs.shape
    scores = logprobs.new_zeros(count, len(Column))
    chosen = logprobs.gather(1, upload(query.targets)[:, None].long())
    scores[:, Column.LOGPROB] = chosen[:, 0]
    if query.boundaries is None and not query.wants_details:
        return scores

    boundaries = None if query.boundaries is None else upload(query.boundaries)
    tile = logprobs.new_full((TILE_ROWS[logprobs.device.type], padded_vocab(vocab_size)), LOWEST_LOGPROB)
    for first in range(0, count, len(tile)):
        rows = slice(first, first + len(tile))
        height = len(logprobs[rows])
        tile[:height, :vocab_size] = logprobs[rows].clamp(min=LOWEST_LOGPROB)
        probabilities = tile.softmax(1)
        if boundaries is not None:
            scores[rows, Column.BOUNDARY] = (probabilities * boundaries).sum(1).log()[:height]
        if query.wants_details:
            scores[rows, Column.ENTROPY] = -(probabilities * tile).sum(1)[:height]
            scores[rows, Column.RANK] = 1 + torch.count_nonzero(logprobs[rows] > chosen[rows], 1)
    return scores
