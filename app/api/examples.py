"""Example bodies for /docs, made to suit the model that is served.

Each example goes through the checks of its route. So where a route does not apply, this raises the route's own refusal.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from app.api.routes.chat import ChatBody, render
from model.engine.model_info import ModelInfo
from model.engine.pooling import ClassifyTask, EmbedTask
from model.engine.prepare import prepare
from model.engine.scoring import Scorer
from model.errors import UserError
from model.sampling_params import SamplingParams
from model.scoring_params import ClassifyParams, EmbedParams, ScoreParams

Example = Callable[[ModelInfo], dict[str, Any]]

TEXT = "One, two, three,"
NEW_TOKENS = 3
NEW_CHAT_TOKENS = 32
OTHER_TOKENS = 8  # the length of an example that cannot be TEXT


def _text_or_ids(model: ModelInfo) -> str | list[int]:
    """TEXT, or else tokens that the model has. It takes at most half of the context, to leave room for the reply."""
    most = max(model.context // 2, 1)
    ordinary = [id for id in range(model.vocab_size) if id not in model.special_ids]
    if model.tokenizer is None:
        return ordinary[: min(most, OTHER_TOKENS)]
    for text in (TEXT, TEXT.lower().replace(",", "")):
        with suppress(UserError):
            return model.decode(model.encode(text, "prompt")[:most])
    return model.decode(ordinary[-min(most, OTHER_TOKENS) :])


def _text(model: ModelInfo, field: str) -> str:
    model.require_tokenizer(field)
    return str(_text_or_ids(model))


def generate(model: ModelInfo) -> dict[str, Any]:
    prompt = _text_or_ids(model)
    request = prepare([prompt], SamplingParams(max_tokens=NEW_TOKENS), model)
    return {"prompt": prompt, "max_tokens": min(NEW_TOKENS, model.context - request.prompt_tokens)}


def tgi(model: ModelInfo) -> dict[str, Any]:
    return {"inputs": _text(model, "inputs"), "parameters": {"max_new_tokens": generate(model)["max_tokens"]}}


def chat(model: ModelInfo) -> dict[str, Any]:
    model.require_language_model("generate text")
    example = {"messages": [{"role": "user", "content": _text(model, "messages")}], "max_tokens": NEW_CHAT_TOKENS}
    body = ChatBody.parse(example)
    prepare([render(body, model, None)[0]], body.sampling_params(), model, start_tokens=False)
    return example


def score(model: ModelInfo) -> dict[str, Any]:
    text = _text(model, "text")
    Scorer(model, ScoreParams()).task(text)
    return {"text": [text], "detail": "words"}


def embeddings(model: ModelInfo) -> dict[str, Any]:
    text = _text_or_ids(model)
    EmbedTask(text, EmbedParams(), model)
    return {"input": [text]}


def classify(model: ModelInfo) -> dict[str, Any]:
    text = _text_or_ids(model)
    ClassifyTask(text, ClassifyParams(), model)
    return {"input": [text]}


def tokenize(model: ModelInfo) -> dict[str, Any]:
    return {"prompt": _text(model, "prompt")}


def tgi_tokenize(model: ModelInfo) -> dict[str, Any]:
    return {"inputs": _text(model, "inputs")}


def detokenize(model: ModelInfo) -> dict[str, Any]:
    return {"tokens": model.encode(_text(model, "tokens"), "tokens")}


def tokenizer_info(model: ModelInfo) -> dict[str, Any]:
    model.require_tokenizer("/tokenizer_info")
    return {}
