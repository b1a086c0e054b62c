"""Changes to single entries of a step's logits. The host says which entries, and the device changes them."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from model.backends.staging import Staging
from model.backends.step import Floats, Ints
from model.engine.constraints import Bitmask, bitmask_of
from model.engine.slots import Indices


@cache
def _bit_table(device: torch.device) -> Tensor:
    """For each value of a byte, what to add to the logits of its eight tokens."""
    bits = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
    return torch.from_numpy(np.where(bits, 0, -np.inf).astype(np.float32)).to(device)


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
        self.allowed: dict[int, Bitmask] = {}  # by row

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

    def allow_only(self, rows: Indices, masks: list[Bitmask]) -> None:
        """At most once for a row."""
        self.allowed.update(zip(rows.tolist(), masks, strict=True))

    def apply_bans(self) -> None:
        """A row's bans are lifted if they would leave it nothing to draw. `allow_only` always holds."""
        if self.allowed:
            self._mask(list(self.allowed))
        if self.banned:
            self._ban_unless_all(*(np.concatenate(column) for column in zip(*self.banned, strict=True)))

    def _mask(self, rows: list[int]) -> None:
        vocab_size = self.logits.shape[1]
        table = _bit_table(self.logits.device)
        masks = self.staging.upload(np.stack([self.allowed[row] for row in rows])).int()
        if self.logits.is_cpu:  # a row at a time stays in the cache, and is several times faster
            for row, mask in zip(rows, masks, strict=True):
                self.logits[row].add_(table.index_select(0, mask).view(-1)[:vocab_size])
        else:
            amounts = table.index_select(0, masks.view(-1)).view(len(rows), -1)
            self.logits.index_add_(0, self.staging.upload(np.array(rows)), amounts[:, :vocab_size])

    def _ban_unless_all(self, rows: Indices, tokens: Ints) -> None:
        vocab_size = self.logits.shape[1]
        bans = np.bincount(rows, minlength=len(self.logits))
        choices = np.full(len(bans), vocab_size)
        for row, mask in self.allowed.items():
            choices[row] = np.bitwise_count(mask).sum()
        for row in np.flatnonzero(bans >= choices).tolist():
            own = rows == row
            left = ~bitmask_of(tokens[own], vocab_size) & self.allowed.get(row, bitmask_of(slice(None), vocab_size))
            if not left.any():
                rows = rows[~own]
                tokens = tokens[~own]
        self.flat.index_fill_(0, self.staging.upload(rows * self.stride + tokens), -torch.inf)

    def _places(self, rows: Indices, tokens: Ints) -> Tensor:
        starts = (rows * self.stride).astype(np.int32)
        return self.staging.upload((starts + tokens).ravel())
