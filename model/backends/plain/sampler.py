"""Draws a token from each row of logits, without waiting for the device and without PyTorch's generators."""

import random
from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from model.backends.plain.tiles import pad
from model.backends.scores import Upload
from model.backends.step import NOT_FINITE, Draws
from model.networks.sampling import WHOLE, filtered

Filters = tuple[float, int, float, float, float]


def draw_tokens(logits: Tensor, draws: Draws, tile: int, upload: Upload) -> Tensor:
    """int32 tokens [draws] from logits [draws, padded vocabulary]. Rows that have the same filters go together."""
    top, tokens = logits.max(1)
    not_finite = ~top.isfinite()
    rows_with: defaultdict[Filters, list[int]] = defaultdict(list)
    for row in draws.temperatures.nonzero()[0].tolist():
        rows_with[draws.filters(row)].append(row)

    for filters, members in rows_with.items():
        padded = pad(np.array(members), tile)
        noise = np.array([random.Random(key % 2**64).getrandbits(63) for key in draws.keys[padded].tolist()], np.int64)
        for rows, bits in zip(upload(padded).view(-1, tile), upload(noise).view(-1, tile), strict=True):
            finite_logits = logits.index_select(0, rows).masked_fill_(not_finite.index_select(0, rows)[:, None], 0)
            tokens.index_copy_(0, rows, _choose(filtered(finite_logits, *filters), bits))
    return tokens.masked_fill_(not_finite, NOT_FINITE).int()


def _choose(logits: Tensor, bits: Tensor) -> Tensor:
    """Gives each token a stretch of the integers as long as its probability, and sees where the random bits fall."""
    ends = (logits.softmax(1) * WHOLE).long().cumsum(1)
    return torch.searchsorted(ends, bits[:, None] % ends[:, -1:], right=True)[:, 0]
