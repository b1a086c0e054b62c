"""OpenAI's POST /v1/embeddings, and vLLM's POST /classify."""

import base64
import time
from collections.abc import Iterator
from typing import ClassVar, Literal, TypedDict

from fastapi import Request, Response
from pydantic import Field, SkipValidation

from app.api.body import read_body
from app.api.context import context_of, in_thread_if_large
from app.api.encoding import encoded_one_by_one, json_response
from app.api.measuring import MeasureBody, check_count, respond
from model import limits
from model.engine.client import Usage
from model.engine.pooling import Classification, ClassifyTask, Embedding, EmbedTask
from model.engine.tasks import named_tasks
from model.errors import ParameterError
from model.inputs import GivenTexts, read_texts_or_ids
from model.scoring_params import ClassifyParams, EmbedParams


class InputBody(MeasureBody):
    unsupported: ClassVar = MeasureBody.unsupported | {"messages": None, "add_special_tokens": True}

    input: SkipValidation[str | list[str] | list[int] | list[list[int]]] = Field(
        description="A text or its token ids, or a list of them."
    )


class EmbeddingsBody(InputBody, EmbedParams):
    unsupported: ClassVar = InputBody.unsupported | {
        "normalize": True,
        "use_activation": True,
        "embed_dtype": "float32",
        "endianness": "native",
    }

    encoding_format: Literal["float", "base64"] = Field(default="float", description="base64 is of little-endian fp32.")
    dimensions: int | None = Field(default=None, description="If it is given, it has to be the model's width.")


class ClassifyBody(InputBody, ClassifyParams):
    use_activation: bool = Field(default=True, description="Without it, `probs` holds the logits.")


class EmbeddingEntry(TypedDict):
    """`embedding` is a string if `encoding_format` is base64."""

    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingsReply(TypedDict):
    object: Literal["list"]
    model: str
    data: list[EmbeddingEntry]
    usage: Usage


class ClassEntry(TypedDict):
    """`label` is that of the likeliest class. `probs` and `logits` have an entry for each class."""

    index: int
    label: str
    probs: list[float]
    logits: list[float]
    num_classes: int


class ClassifyReply(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    data: list[ClassEntry]
    usage: Usage


async def _read_input(request: Request, body: InputBody) -> GivenTexts:
    context_of(request).field_names = {"text": "input"}
    check_count(body.input, "input")
    lists = [body.input, *body.input[: limits.TEXTS]] if isinstance(body.input, list) else []
    size = sum(len(each) for each in lists if isinstance(each, list))
    return await in_thread_if_large(request, size, lambda: read_texts_or_ids(body.input))


def _check_embeddings(body: EmbeddingsBody, texts: GivenTexts, width: int) -> None:
    if body.dimensions not in (None, width):
        raise ParameterError(f"`dimensions` can only be {width}, which is this model's width.", "dimensions")
    if body.model.startswith("text-embedding-") and not isinstance(texts.items[0], str):
        raise ParameterError(
            "`input` holds token ids of one of OpenAI's models, which mean other words to this one: send text. "
            "In LangChain, set check_embedding_ctx_length=False.",
            "input",
        )


async def embeddings(request: Request) -> Response:
    """A vector of length 1 for each text."""
    body = await read_body(request, EmbeddingsBody)
    model = context_of(request).model
    texts = await _read_input(request, body)
    _check_embeddings(body, texts, model.width)

    def entry(index: int, vector: Embedding) -> EmbeddingEntry:
        is_base64 = body.encoding_format == "base64"
        encoded = base64.b64encode(vector.astype("<f4").tobytes()).decode() if is_base64 else vector.tolist()
        return {"object": "embedding", "index": index, "embedding": encoded}

    def write(vectors: Iterator[Embedding], usage: Usage) -> Response:
        data = encoded_one_by_one(entry(index, vector) for index, vector in enumerate(vectors))
        return json_response(EmbeddingsReply(object="list", model=model.name, data=data, usage=usage))

    tasks = named_tasks(lambda index: EmbedTask(texts.items[index], body, model), texts)
    return await respond(request, body, tasks, sum(map(len, texts.items)), write)


async def classify(request: Request) -> Response:
    """The class of each text, from a model with a classification head. A reward is the only one of its `logits`."""
    context = context_of(request)
    body = await read_body(request, ClassifyBody)
    model = context.model
    texts = await _read_input(request, body)

    def entry(index: int, result: Classification) -> ClassEntry:
        probs = result.probs if body.use_activation else result.logits
        return {
            "index": index,
            "label": result.label,
            "probs": probs,
            "logits": result.logits,
            "num_classes": len(probs),
        }

    def write(results: Iterator[Classification], usage: Usage) -> Response:
        data = encoded_one_by_one(entry(index, result) for index, result in enumerate(results))
        reply: ClassifyReply = {
            "id": f"classify-{context.id}",
            "object": "list",
            "created": int(time.time()),
            "model": model.name,
            "data": data,
            "usage": usage,
        }
        return json_response(reply)

    tasks = named_tasks(lambda index: ClassifyTask(texts.items[index], body, model), texts)
    return await respond(request, body, tasks, sum(map(len, texts.items)), write)
