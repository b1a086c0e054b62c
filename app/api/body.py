"""Reading a request's body, and checking it against a dialect's fields."""

import asyncio
import json
from typing import Any, ClassVar, TypeVar

from fastapi import Request
from pydantic import ConfigDict, Field
from starlette.requests import ClientDisconnect

from app import limits
from app.api.context import context_of, in_thread_if_large
from app.api.engine_client import ClientLeftError
from app.api.errors import HttpError
from app.api.memory_budget import PER_BODY_BYTE
from model.errors import UserError
from model.sampling_params import SamplingParams
from model.validation import Validated

BYTES_PER_UNIT = 16  # parsing this many bytes takes about as long as tokenizing one character

# Options of other servers and of transformers that would change the reply, each with the value that does nothing.
# Ignoring one would give a wrong answer, so every dialect refuses them.
NOT_BUILT: dict[str, Any] = {
    # Beam search, and other searches.
    **dict.fromkeys(["num_beams", "num_beam_groups", "length_penalty", "num_return_sequences", "guidance_scale"], 1),
    **dict.fromkeys(["diversity_penalty", "penalty_alpha"], 0),
    **dict.fromkeys(["use_beam_search", "early_stopping"]),
    # Constraints.
    **dict.fromkeys(["grammar", "json_schema", "regex", "choice", "structured_outputs", "structural_tag"]),
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar", "allowed_token_ids"]),
    **dict.fromkeys(["bad_words", "bad_words_ids", "force_words_ids", "suppress_tokens", "begin_suppress_tokens"]),
    **dict.fromkeys(["sequence_bias", "logits_processors", "forced_eos_token_id", "eos_token_id"]),
    "response_format": {"type": "text"},
    # Other filters and penalties.
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "top_a", "mirostat", "dry_multiplier", "xtc_probability"], 0),
    **dict.fromkeys(["tfs_z", "encoder_repetition_penalty"], 1),
    # Lengths that count the prompt, and other inputs and outputs.
    **dict.fromkeys(["min_length", "priority"], 0),
    **dict.fromkeys(["max_length", "watermark", "suffix", "prompt_embeds", "adapter_id", "prompt_logprobs"]),
    **dict.fromkeys(["return_token_ids", "return_tokens_as_token_ids"]),
}
# What transformers, TGI and llama.cpp call options that we have.
OTHER_NAMES = {
    "min_new_tokens": "min_tokens",
    "stop_sequences": "stop",
    "stop_strings": "stop",
    "repeat_penalty": "repetition_penalty",
    "n_predict": "max_tokens",
}


def _describe(schema: dict[str, Any], body: type["Body"]) -> None:
    """/docs shows the body's example, and no inherited field that it refuses or calls by another name."""
    for name in (*body.unsupported, *body.aliases):
        schema["properties"].pop(name, None)
    if body.example:
        schema["examples"] = [body.example]


class Body(Validated):
    """Types are strict, and null is the same as leaving a field out."""

    model_config = ConfigDict(strict=True, json_schema_extra=_describe)
    ignores_unknown: ClassVar = True
    example: ClassVar[dict[str, Any]] = {}


class RequestBody(Body):
    """A whole body, as opposed to a part of one."""

    model: str = Field(
        default="", description="Which model. By default the first; if only one is served, any name will do."
    )


class SamplingBody(Body, SamplingParams):
    """A body that has the sampling options among its fields."""

    aliases: ClassVar = SamplingParams.aliases | OTHER_NAMES
    unsupported: ClassVar = NOT_BUILT | {"do_sample": True}

    stream: bool = Field(default=False, description="Reply with server-sent events, one for each token.")

    def sampling_params(self, **changes: Any) -> SamplingParams:
        """The options alone, without the prompt. `changes` are not checked."""
        options = SamplingParams.model_fields
        given = {name: value for name, value in self.given().items() if name in options}
        return SamplingParams.unchecked(given | changes)


BodyType = TypeVar("BodyType", bound=RequestBody)


async def _read_bytes(request: Request) -> bytearray:
    context = context_of(request)

    def make_room(size: int) -> None:
        if size > limits.BODY_BYTES:
            raise HttpError(413, f"The body is over the limit of {limits.BODY_BYTES} bytes.")
        context.reserve(PER_BODY_BYTE * size)

    declared = int(request.headers.get("content-length", 0))
    make_room(declared)
    body = bytearray()
    seconds = context.worker.settings.client_timeout
    try:
        async with asyncio.timeout(seconds):
            async for chunk in request.stream():
                body += chunk
                if len(body) > declared:
                    make_room(len(body))
    except TimeoutError:
        raise HttpError(408, f"The body did not arrive within {seconds:g} seconds.") from None
    except ClientDisconnect:
        raise ClientLeftError from None
    return body


def _parse_json(body: bytearray) -> dict[str, Any]:
    try:
        data = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise UserError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(data, dict):
        raise UserError("The body should be a JSON object.")
    return data


async def read_body(request: Request, kind: type[BodyType], tgi_kind: type[BodyType] | None = None) -> BodyType:
    """The body is JSON, whatever its content type says. With `inputs` it is of `tgi_kind`, if the route has one.

    The request's context then has the model that the body names.
    """
    body = await _read_bytes(request)

    def parse() -> BodyType:
        data = _parse_json(body)
        if tgi_kind is None or data.get("inputs") is None:
            return kind.parse(data)
        context_of(request).is_tgi = True
        if data.get("prompt") is not None:
            raise UserError("Send either `prompt` or `inputs`, not both.")
        return tgi_kind.parse(data)

    parsed = await in_thread_if_large(request, len(body) // BYTES_PER_UNIT, parse)
    context_of(request).select_model(parsed.model)
    return parsed
