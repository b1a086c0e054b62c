"""Changes to single entries of a step's logits. The host says which entries, and the device changes them."""

import numpy as np
import torch
from torch import Tensor

from model.backends.staging import Staging
from model.backends.step import Floats, Ints
from model.engine.slots import Indices


class LogitEdits:
    """`tokens` and the values beside them are [rows, entries].

    A row may list a token again only with a value that does nothing, so that the order of a card's sums cannot matter.
    """

    def __init__(self, logits: Tensor, staging: Staging) -> None:
        self.logits = logits
        self.staging = staging
        self.stride = logits.stride(0)
        self.flat = logits.as_strided(((len(logits) - 1) * self.stride + logits.shape[1],), (1,))
        self.banned: list[tuple[Indices, Ints]] = []
        self.allowed: dict[int, Ints] = {}

    def add(self, rows: Indices, tokens: Ints, amounts: Floats) -> None:
        self.flat.index_add_(0, self._places(rows[:, None], tokens), self.staging.upload(amounts.ravel()))

    def penalize(self, rows: Indices, tokens: Ints, factors: Floats) -> None:
        """Divides positive logits by their factors, and multiplies negative ones."""
        places = self._places(rows[:, None], tokens)
        on_device = self.staging.upload(factors.ravel())
        before = self.flat.index_select(0, places)
        after = before.clamp(max=0).mul_(on_device).addcdiv_(before.clamp(min=0), on_device)
        self.flat.index_add_(0, places, after.sub_(before))

    def ban(self, rows: Indices, tokens: Ints) -> None:
        """Here both are flat, with a row for each token."""
        if len(rows):
            self.banned.append((rows, tokens))

    def allow_only(self, row: int, tokens: Ints) -> None:
        self.allowed[row] = tokens

    def apply_bans(self) -> None:
        """A row's bans are lifted if they would leave it nothing to draw. `allow_only` always holds."""
        for row, tokens in self.allowed.items():
            ids = self.staging.upload(tokens.astype(np.int64))
            logits = self.logits[row]
            kept = logits.index_select(0, ids)
            logits.fill_(-torch.inf).index_copy_(0, ids, kept)
        if not self.banned:
            return
        rows = np.concatenate([rows for rows, _ in self.banned])
        tokens = np.concatenate([tokens for _, tokens in self.banned])
        vocab_size = self.logits.shape[1]
        for row in {*self.allowed, *np.flatnonzero(np.bincount(rows) >= vocab_size).tolist()}:
            candidates = self.allowed[row] if row in self.allowed else np.arange(vocab_size)
            own = rows == row
            if np.isin(candidates, tokens[own]).all():
                rows = rows[~own]
                tokens = tokens[~own]
        self.flat.index_fill_(0, self.staging.upload(rows * self.stride + tokens), -torch.inf)

    def _places(self, rows: Indices, tokens: Ints) -> Tensor:
        starts = (rows * self.stride).astype(np.int32)
        return self.staging.upload((starts + tokens).ravel())
