"""How a text that is longer than the context is read: in windows, or cut short."""

from collections.abc import Iterator
from typing import NamedTuple

from model.sampling_params import TruncationSide

# A model that never saw its last positions in training writes nonsense there: distilgpt2 nearly always ends the text.
UNUSED_POSITIONS = 8


def sliding_length(context: int) -> int:
    """The length at which a text with a sliding window is cut down to `kept_length`."""
    return context - min(UNUSED_POSITIONS, context // 8)


def kept_length(context: int) -> int:
    return max(context // 2, 1)


class Span(NamedTuple):
    start: int
    first_scored: int
    end: int


def scoring_spans(length: int, context: int, stride: int) -> Iterator[Span]:
    """Windows that begin `stride` apart. No token is scored twice, and nothing predicts the first of a window."""
    scored_to = 0
    for start in range(0, length, stride):
        span = Span(start, first_scored=max(scored_to, start + 1), end=min(start + context, length))
        if span.first_scored < span.end:
            yield span
        scored_to = span.end


def overlapping_spans(length: int, context: int) -> Iterator[Span]:
    """Windows that score every token but the first. After the first window, each has half a window before it."""
    if length <= context:
        return scoring_spans(length, context, context)
    return sliding_spans(length, context)


def sliding_spans(length: int, context: int) -> Iterator[Span]:
    """Windows that overlap by half, and leave the context's last positions unused."""
    window = sliding_length(context)
    return scoring_spans(length, window, stride=max(window // 2, 1))


def truncated(ids: list[int], length: int, side: TruncationSide) -> list[int]:
    """At most `length` tokens, which is 1 or more. `side` is the end that is cut off."""
    return ids[:length] if side == "right" else ids[-length:]
