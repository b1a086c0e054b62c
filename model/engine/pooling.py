"""Embeddings and classes, both of which are made of the last norm's outputs."""

from collections.abc import Iterator

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from model.engine.model_info import ModelInfo
from model.engine.request import Prompt
from model.engine.tasks import ANY_TOKEN, MeasureTask, Outcome
from model.engine.windows import truncated
from model.errors import ContextLengthError, ParameterError, UserError
from model.sampling_params import FIT_THE_CONTEXT
from model.scoring_params import ClassifyParams, EmbedParams

Embedding = NDArray[np.float32]


class Classification(Struct):
    label: str  # of the likeliest class
    probs: list[float]  # for each class
    logits: list[float]  # a reward model has one, which is the reward


class _PoolingTask(MeasureTask[Outcome]):
    measure = "mean"

    def __init__(self, model: ModelInfo, ids: list[int], first: int) -> None:
        """Sums the outputs from token `first` on."""
        self.ids = ids
        self.first = first
        self.columns = model.width
        self.token_count = len(ids)

    def windows(self) -> Iterator[Prompt]:
        yield Prompt([*self.ids, ANY_TOKEN], score_from=self.first + 1)


class EmbedTask(_PoolingTask[Embedding]):
    def __init__(self, text: str | list[int], params: EmbedParams, model: ModelInfo) -> None:
        if not model.width:
            raise UserError(f"{model.name} is a bigram, which has no embeddings.")
        start = model.start_ids if isinstance(text, str) else []
        ids = start + _fit(_tokenize(text, model), params, model.context - len(start))
        super().__init__(model, ids, len(start) if params.pooling == "mean" else len(ids) - 1)

    def outcome_of(self, rows: NDArray[np.float64]) -> Embedding:
        total = rows[0]
        embedding: Embedding = (total / (np.sqrt(np.square(total).sum()) or 1)).astype(np.float32)
        return embedding


class ClassifyTask(_PoolingTask[Classification]):
    """The text gets the tokens that it would have had in training, both before and after it."""

    def __init__(self, text: str | list[int], params: ClassifyParams, model: ModelInfo) -> None:
        if model.classifier is None:
            raise UserError(f"{model.name} has no classification head: it is a language model.")
        self.classifier = model.classifier
        ids = _tokenize(text, model)
        if length := self.classifier.input_length:
            if not model.end_ids:
                raise UserError(f"{model.name} has no end-of-text token to pad with: load it with `tokenizer`.")
            ids = ids[:length] if params.truncate_prompt_tokens is None else _fit(ids, params, length)
            ids += [model.end_ids[0]] * (length - len(ids))
        else:
            before = model.start_ids if isinstance(text, str) else []
            after = self.classifier.end_ids if isinstance(text, str) else []
            ids = before + _fit(ids, params, model.context - len(before) - len(after)) + after
            while len(ids) > 1 and ids[-1] == self.classifier.skipped_id:
                ids.pop()
        super().__init__(model, ids, len(ids) - 1)

    def entries(self) -> int:
        return 2 * len(self.classifier.labels) + self.columns // 8  # the vector is held too, but only as bytes

    def outcome_of(self, rows: NDArray[np.float64]) -> Classification:
        logits = self.classifier.logits(rows[0])
        label = self.classifier.labels[logits.argmax()]
        return Classification(label, self.classifier.probabilities(logits).tolist(), logits.tolist())


def _tokenize(text: str | list[int], model: ModelInfo) -> list[int]:
    if isinstance(text, str):
        text = model.encode(text, "text")
    else:
        model.check_ids(text, "text")
    if not text:
        raise ParameterError("`text` is empty: it has to have at least one token.", "text")
    return text


def _fit(ids: list[int], params: ClassifyParams, room: int) -> list[int]:
    """A text is cut only if the request says so."""
    keep = params.truncate_prompt_tokens
    if keep is not None:
        keep = max(room if keep == FIT_THE_CONTEXT else min(keep, room), 1)
        ids = truncated(ids, keep, params.truncation_side)
    if len(ids) > room:
        message = f"`text` has {len(ids)} tokens, and {room} fit: shorten it, or set `truncate_prompt_tokens` to -1."
        raise ContextLengthError(message, "text")
    return ids
