"""What the engine asks of a back end in one step.

- A *slot* is the number that a running sequence keeps from its admission to its end.
- A *row* is one token of one sequence. A step is a flat list of rows.
- A *pick* is a row whose logits are wanted, to draw the next token or to score a known one.
- A *page* is a block of the key/value cache that holds PAGE tokens of one sequence. An *entry* holds one token.
"""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

PAGE = 16  # tokens in a page of the key/value cache
LAST_DRAWN = -1  # stands for the token that was last drawn for a slot, which the host has not seen yet
NOT_FINITE = -2  # drawn in place of a token from a row whose logits hold NaN or +inf

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]


class Column(IntEnum):
    """Of a row of scores. A column that was not asked for holds anything."""

    LOGPROB = 0  # of the target; NaN if the logits are not finite
    BOUNDARY = 1  # the log of the boundary tokens' total probability
    ENTROPY = 2  # in nats
    RANK = 3  # of the target: 1, plus the tokens that are likelier


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def cache_entries(page_table: Ints, slots: NDArray[np.integer], positions: NDArray[np.integer]) -> NDArray[np.integer]:
    """Where these tokens' keys and values are kept, counted in tokens from the start of the cache."""
    pages, offsets = np.divmod(positions, PAGE)
    entries: NDArray[np.integer] = page_table[slots, pages] * PAGE + offsets
    return entries


def padded_vocab(vocab_size: int) -> int:
    """The length of a row of logits in memory. Rows are all aligned alike, as PyTorch's sums follow the alignment."""
    return round_up(vocab_size, 256)


@dataclass(frozen=True)
class Capacity:
    """The most that a back end is ever asked for. It allocates for this once."""

    slots: int  # sequences that run at once
    rows: int  # tokens in a step
    picks: int  # rows in a step whose logits are wanted
    pages: int  # pages in the cache
    vocab_size: int  # ids that can be drawn; the head's rows beyond are padding


@dataclass
class Draws:
    """How to draw a token from each of a step's first picks. Every array has one entry a draw.

    The filters apply in transformers' order: temperature, top-k, top-p, min-p, typical-p. Tokens that tie are kept or
    dropped together, and one always survives. A logit of -inf is never drawn; each row has a finite one.
    """

    keys: NDArray[np.int64]  # random bits made of (seed, choice, position): the draw's only source of chance
    temperatures: Floats  # 0 takes the likeliest token (the lowest id of a tie); otherwise at least 1e-6
    top_ks: Ints  # 0 is off; otherwise under the vocabulary's size
    top_ps: Floats  # 1 is off
    min_ps: Floats  # 0 is off
    typical_ps: Floats  # 1 is off

    def __len__(self) -> int:
        return len(self.keys)

    def filters(self, i: int) -> tuple[float, int, float, float, float]:
        """One draw's settings, as `sampling.filtered` takes them."""
        return (
            float(self.temperatures[i]),
            int(self.top_ks[i]),
            float(self.top_ps[i]),
            float(self.min_ps[i]),
            float(self.typical_ps[i]),
        )

    @classmethod
    def greedy(cls, count: int) -> "Draws":
        return cls(
            keys=np.zeros(count, np.int64),
            temperatures=np.zeros(count, np.float32),
            top_ks=np.zeros(count, np.int32),
            top_ps=np.ones(count, np.float32),
            min_ps=np.zeros(count, np.float32),
            typical_ps=np.ones(count, np.float32),
        )


@dataclass
class Step:
    """A flat batch: one row a token, with no padding. A sequence's rows are adjacent and in order."""

    tokens: Ints  # [rows]
    positions: Ints  # [rows]
    slots: Ints  # [rows]: whose token it is
    page_table: Ints  # [all slots, pages in a context]: where each slot's keys and values are kept
    picks: Ints  # the rows whose logits are wanted, maybe none: first those to draw from, then those only scored
    draws: Draws
    wants_residuals: bool = False  # every row has to go through the last block, not only the picks

    def tiles(self, height: int) -> tuple[Ints, Ints]:
        """Cuts each sequence's rows into runs of at most `height`. Returns each run's first row and its row count."""
        rows = np.arange(len(self.slots), dtype=np.int32)
        begins = np.empty(len(rows), np.bool_)
        begins[0] = True
        np.not_equal(self.slots[1:], self.slots[:-1], out=begins[1:])
        if np.count_nonzero(begins) == len(rows):  # the usual step, with one row for each sequence
            return rows, begins.astype(np.int32)
        firsts = rows[(rows - np.maximum.accumulate(rows * begins)) % height == 0]
        counts = -firsts
        counts[:-1] += firsts[1:]
        counts[-1] += len(rows)
        return firsts, counts
