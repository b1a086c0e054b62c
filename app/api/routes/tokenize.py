"""The tokenizer's own routes. Only the size of the body limits them, not the context."""

from typing import NotRequired, TypedDict

from fastapi import Request, Response
from msgspec import Struct
from pydantic import Field

from app.api.body import RequestBody, read_body
from app.api.context import ModelQuery, context_of, in_thread_if_large
from app.api.encoding import json_response
from app.api.memory_budget import PER_BODY_BYTE, PER_LOGPROB, PER_PROMPT_TOKEN
from app.api.routes.tgi import TgiBody
from app.limits import BODY_BYTES
from model import limits
from model.engine.model_info import ModelInfo
from model.errors import ParameterError
from model.validation import Items, Text


class TokenizeBody(RequestBody):
    prompt: Text
    add_special_tokens: bool = Field(
        default=True, description="Put the tokenizer's start tokens first, as in a prompt."
    )
    return_token_strs: bool = Field(default=False, description="Add each token's text.")


class DetokenizeBody(RequestBody):
    tokens: Items[int]


class TokenizeReply(TypedDict):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizeReply(TypedDict):
    prompt: str


class TokenizerInfo(TypedDict):
    """It has those special tokens that the tokenizer has."""

    bos_token: NotRequired[str]
    eos_token: NotRequired[str]
    unk_token: NotRequired[str]
    sep_token: NotRequired[str]
    pad_token: NotRequired[str]
    cls_token: NotRequired[str]
    mask_token: NotRequired[str]
    vocab_size: int
    model_max_length: int
    chat_template: str | None


class TgiTokenSpan(Struct, gc=False):
    """A token of `inputs`. `start` and `stop` are offsets in bytes."""

    id: int
    text: str
    start: int
    stop: int


def _tokenize(model: ModelInfo, body: TokenizeBody) -> Response:
    ids = model.encode(body.prompt, "prompt")
    if body.add_special_tokens:
        ids[:0] = model.start_ids
    texts = [model.texts[id] for id in ids] if body.return_token_strs else None
    return json_response(TokenizeReply(count=len(ids), max_model_len=model.context, tokens=ids, token_strs=texts))


def _tokenize_for_tgi(model: ModelInfo, text: str) -> Response:
    ids = model.encode(text, "inputs")
    if len(ids) > limits.ENTRIES:
        raise ParameterError(f"`inputs` has over {limits.ENTRIES} tokens: split it, or send it as `prompt`.", "inputs")
    ids[:0] = model.start_ids
    spans = [(0, 0)] * len(model.start_ids) + model.require_tokenizer("inputs").offsets(text)
    return json_response([TgiTokenSpan(id, model.texts[id], *span) for id, span in zip(ids, spans, strict=True)])


async def tokenize(request: Request) -> Response:
    """Text to token ids. A body with `inputs` gets TGI's reply, with byte offsets."""
    context = context_of(request)
    body = await read_body(request, TokenizeBody, TgiBody)
    model = context.model
    if isinstance(body, TgiBody):
        context.reserve(PER_LOGPROB * min(len(body.inputs.encode()), limits.ENTRIES))  # an entry is about as large
        return await in_thread_if_large(request, len(body.inputs), lambda: _tokenize_for_tgi(model, body.inputs))
    assert isinstance(body, TokenizeBody)
    return await in_thread_if_large(request, len(body.prompt), lambda: _tokenize(model, body))


async def detokenize(request: Request) -> Response:
    """Token ids to text."""
    context = context_of(request)
    ids = (await read_body(request, DetokenizeBody)).tokens
    model = context.model
    tokenizer = model.require_tokenizer("tokens")

    def text_bytes() -> int:
        model.check_ids(ids, "tokens")
        return sum(len(model.pieces[id]) for id in ids)

    size = await in_thread_if_large(request, len(ids), text_bytes)
    if size > BODY_BYTES:  # a few bytes of ids can spell a hundred of text
        raise ParameterError(f"`tokens` spell over {BODY_BYTES} bytes: split them.", "tokens")
    context.reserve(max(PER_BODY_BYTE * size, PER_PROMPT_TOKEN * len(ids)))
    return await in_thread_if_large(
        request, len(ids), lambda: json_response(DetokenizeReply(prompt=tokenizer.decode(ids)))
    )


async def tokenizer_info(request: Request, name: ModelQuery = None) -> Response:
    """The special tokens and the chat template."""
    model = context_of(request).select_model(name)
    tokenizer = model.require_tokenizer("/tokenizer_info")
    sizes = {"vocab_size": model.vocab_size, "model_max_length": model.context}
    return json_response({**tokenizer.special_tokens, **sizes, "chat_template": tokenizer.chat_template})
