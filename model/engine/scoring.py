"""From a text to the windows that score it, and from their numbers to a `Score`."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from model.data.documents import separator_of
from model.engine.model_info import ModelInfo
from model.engine.request import SCORE_COLUMNS, Measure, Prompt
from model.engine.tasks import ANY_TOKEN, MeasureTask
from model.engine.windows import Span, overlapping_spans, scoring_spans
from model.engine.words import WordScore, score_words
from model.errors import ParameterError, UserError
from model.scoring_params import ScoreParams
from model.tokenizers.tokenizer import Tokenizer

LARGEST_LOSS = 700  # whose exponential a float can hold


class TokenScore(Struct, gc=False):
    """The numbers are None for a first token with nothing before it."""

    text: str  # the text from `start` to `end`. Each of the tokens that spell one character has all of it
    token_id: int
    start: int  # in characters
    end: int
    logprob: float | None
    entropy: float | None  # of the model's prediction for this place, in nats
    rank: int | None  # 1 for the likeliest token


class Score(Struct, omit_defaults=True, repr_omit_defaults=True):
    logprob: float  # in nats
    token_count: int  # of those that were scored
    perplexity: float | None  # None if there were none
    words: list[WordScore] | None = None
    tokens: list[TokenScore] | None = None


class Perplexity(NamedTuple):
    perplexity: float
    tokens: int  # in the text
    scored_tokens: int
    loss: float  # in nats a token


def _score_of(logprobs: NDArray[np.float64]) -> Score:
    total = float(logprobs.sum())
    count = len(logprobs)
    return Score(total, count, math.exp(min(-total / count, LARGEST_LOSS)) if count else None)


def score_start_ids(tokenizer: Tokenizer) -> list[int]:
    """The tokenizer's own start, or else what stands between documents in training. A vocabulary may have neither."""
    if tokenizer.start_ids:
        return tokenizer.start_ids
    if (bos_id := tokenizer.vocabulary.id_of("bos_token")) is not None:
        return [bos_id]
    with suppress(UserError):
        return separator_of(tokenizer)
    return []


def _character_offsets(tokenizer: Tokenizer, text: str) -> NDArray[np.intp]:
    """[tokens, 2]: from the character that holds each token's first byte, to the end of that which holds its last."""
    offsets = np.array(tokenizer.offsets(text), np.intp).reshape(-1, 2)
    if text.isascii():
        return offsets
    is_first_byte = np.frombuffer(text.encode() + b" ", np.uint8) & 0xC0 != 0x80
    character_starts = np.flatnonzero(is_first_byte)
    starts = character_starts.searchsorted(offsets[:, 0], "right") - 1
    return np.stack([starts, character_starts.searchsorted(offsets[:, 1])], axis=1)


class Scorer:
    """Makes the tasks of one call."""

    def __init__(self, model: ModelInfo, params: ScoreParams) -> None:
        model.require_language_model("score text")
        if model.tokenizer is None:
            raise ParameterError("This model has no tokenizer to read `text` with: load it with `tokenizer`.", "text")
        if model.context < 2:
            raise UserError(f"{model.name} has a context of one token, and it takes two to score one.")
        self.model = model
        self.tokenizer = model.tokenizer
        self.params = params
        self.start_ids = score_start_ids(self.tokenizer) if params.start_token else []
        self.measure: Measure = "details" if params.detail == "tokens" else "logprobs"
        if params.detail == "words" and params.word_boundary and model.boundary_ids:
            self.measure = "boundaries"
        self._last_context: tuple[str, list[int]] = ("", [])

    def task(self, text: str, context: str = "") -> "ScoreTask":
        if context != self._last_context[0]:
            self._last_context = (context, self.model.encode(context, "context"))
        return ScoreTask(self, text, *self._last_context)


class ScoreTask(MeasureTask[Score]):
    """The context and the text are tokenized as one. A token that reaches into the text belongs to the text."""

    def __init__(self, scorer: Scorer, text: str, context: str, context_ids: list[int]) -> None:
        self.scorer = scorer
        self.text = text
        self.before = context + scorer.params.separator if context and text else context
        ids = scorer.model.encode(self.before + text, "text")
        self.ids = scorer.start_ids + ids
        self.measure = scorer.measure
        self.columns = len(SCORE_COLUMNS[self.measure])
        self.token_count = len(self.ids)
        is_cut_cleanly = self.before == context and ids[: len(context_ids)] == context_ids
        self._context_tokens = len(context_ids) if is_cut_cleanly else None

    def _offsets(self) -> NDArray[np.intp]:
        return _character_offsets(self.scorer.tokenizer, self.before + self.text)

    @cached_property
    def first(self) -> int:
        """Where the text's own tokens begin. Offsets take memory, so a server first looks at `token_count`."""
        count = self._context_tokens
        if count is None:
            count = bisect_right(self._offsets()[:, 1], len(self.before))
        return len(self.scorer.start_ids) + count

    def entries(self) -> int:
        entries = len(Score.__struct_fields__)
        if self.scorer.params.detail == "words":
            entries += len(self.text.split()) * len(WordScore.__struct_fields__)
        elif self.scorer.params.detail == "tokens":
            entries += (len(self.ids) - self.first) * len(TokenScore.__struct_fields__)
        return entries

    def windows(self) -> Iterator[Prompt]:
        count = len(self.ids)
        if self.first == count:
            return
        spans: Iterable[Span] = overlapping_spans(count, self.scorer.model.context) if count > 1 else [Span(0, 1, 1)]
        for span in spans:
            tokens = self.ids[span.start : span.end]
            if self.measure == "boundaries" and span.end == count:
                tokens.append(ANY_TOKEN)  # for the boundary after the last word
            score_from = max(span.first_scored, self.first) - span.start
            if score_from < len(tokens):
                yield Prompt(tokens, score_from=score_from)

    def outcome_of(self, rows: NDArray[np.float64]) -> Score:
        ids = self.ids[self.first :]
        unscored = int(self.first == 0 and bool(ids))  # nothing predicts the very first token
        score = _score_of(rows[: len(ids) - unscored, 0])
        detail = self.scorer.params.detail
        if detail == "text":
            return score

        offsets = self._offsets()
        offsets = (offsets[len(offsets) - len(ids) :] - len(self.before)).clip(min=0)
        if detail == "words":
            rows = np.concatenate([np.full((unscored, self.columns), np.nan), rows])
            boundary_ids = self.scorer.model.boundary_ids if self.measure == "boundaries" else None
            score.words = score_words(self.text, ids, offsets, rows, boundary_ids)
            return score
        starts, ends = offsets.T.tolist()
        texts = [self.text[start:end] for start, end in zip(starts, ends, strict=True)]
        logprobs, entropies, ranks = (
            [None] * unscored + column.tolist() for column in (rows[:, 0], rows[:, 1], rows[:, 2].astype(int))
        )
        score.tokens = list(map(TokenScore, texts, ids, starts, ends, logprobs, entropies, ranks))
        return score


class PerplexityTask(MeasureTask[Perplexity]):
    """Scores checked token ids as they are, in windows of the whole context that begin `stride` apart."""

    measure = "logprobs"
    columns = 1

    def __init__(self, ids: NDArray[np.integer], context: int, stride: int) -> None:
        self.ids = ids
        self.context = context
        self.stride = stride
        self.token_count = len(ids)

    def windows(self) -> Iterator[Prompt]:
        for span in scoring_spans(len(self.ids), self.context, self.stride):
            yield Prompt(self.ids[span.start : span.end].tolist(), score_from=span.first_scored - span.start)

    def outcome_of(self, rows: NDArray[np.float64]) -> Perplexity:
        score = _score_of(rows[:, 0])
        assert score.perplexity is not None
        return Perplexity(score.perplexity, len(self.ids), score.token_count, -score.logprob / score.token_count)
