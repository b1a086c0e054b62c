"""From the log-probabilities of tokens to those of words.

Most tokenizers put the space before a word, so a word's tokens do not say that it is over: " cat" may go on as
" catalogue". Its probability therefore has to include that of a boundary coming next, and to leave out that of the
boundary before it, which the previous word has counted (Pimentel and Meister, 2024; Oh and Schuler, 2024).
"""

import math
import re
from collections.abc import Set

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

_WORD = re.compile(r"\S+")


class WordScore(Struct, gc=False):
    text: str
    start: int  # in characters
    end: int
    logprob: float | None  # None for a first word with nothing before it


def score_words(
    text: str, ids: list[int], offsets: NDArray[np.intp], rows: NDArray[np.float64], boundary_ids: Set[int] | None
) -> list[WordScore]:
    """`rows[i, 0]` is token i's log-probability, or NaN if it has none. Without `boundary_ids`, words get plain sums.

    With them, `rows[i, 1]` is the log-probability of a boundary in token i's place, and a further row is for the end.
    """
    matches = list(_WORD.finditer(text))
    word_ends = np.array([match.end() for match in matches], np.intp)
    # A token belongs to the first word that ends after its start. So white space goes to the word that follows it.
    owners = np.maximum.accumulate(word_ends.searchsorted(offsets[:, 0], "right"))
    logprobs = np.bincount(owners, rows[: len(ids), 0], len(matches) + 1)[: len(matches)]

    if boundary_ids is not None and ids and matches:
        # The tokens do not show every boundary: WordPiece, for one, drops the space before a comma.
        ends_in_space = offsets[-1, 1] > word_ends[-1]
        is_shown = np.array([*(id in boundary_ids for id in ids), not ends_in_space])
        boundaries = np.where(is_shown, rows[:, 1], 0)
        firsts = owners.searchsorted(np.arange(len(matches) + 1))  # of each word's tokens, and of those after them all
        logprobs = logprobs + np.diff(boundaries[firsts])
    return [
        WordScore(match[0], match.start(), match.end(), None if math.isnan(logprob) else logprob)
        for match, logprob in zip(matches, logprobs.tolist(), strict=True)
    ]
