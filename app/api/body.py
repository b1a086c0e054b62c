"""Reading a request's body, and checking it against a dialect's fields."""

import asyncio
import json
from typing import Any, ClassVar, TypeVar

from fastapi import Request
from pydantic import ConfigDict, Field
from starlette.requests import ClientDisconnect

from app import limits
from app.api.context import BYTES_PER_UNIT, context_of, in_thread_if_large
from app.api.engine_client import ClientLeftError
from app.api.errors import HttpError
from app.api.memory_budget import PER_ARRIVING_BYTE, PER_BODY_BYTE
from model.errors import UserError
from model.sampling_params import SamplingParams
from model.validation import Validated


def _describe(schema: dict[str, Any], body: type["Body"]) -> None:
    """/docs shows no inherited field that the body refuses or calls by another name."""
    for name in (*body.unsupported, *body.aliases):
        schema["properties"].pop(name, None)


class Body(Validated):
    """Types are strict, and null is the same as leaving a field out."""

    model_config = ConfigDict(strict=True, json_schema_extra=_describe)
    ignores_unknown: ClassVar = True


class RequestBody(Body):
    """A whole body, as opposed to a part of one."""

    model: str = Field(
        default="", description="Which model. By default the first; if only one is served, any name will do."
    )


class SamplingBody(Body, SamplingParams):
    """A body that has the sampling options among its fields."""

    stream: bool = Field(default=False, description="Reply with server-sent events, one for each token.")

    def sampling_params(self, **changes: Any) -> SamplingParams:
        """The options alone, without the prompt. `changes` are not checked."""
        options = SamplingParams.model_fields
        given = {name: value for name, value in self.given().items() if name in options}
        return SamplingParams.unchecked(given | changes)


BodyType = TypeVar("BodyType", bound=RequestBody)


async def _read_bytes(request: Request) -> bytearray:
    context = context_of(request)

    def make_room(expected: int, received: int) -> None:
        """Refuses a body as soon as there is no room to parse it. Until it is whole, it holds only what has come."""
        if expected > limits.BODY_BYTES:
            raise HttpError(413, f"The body is over the limit of {limits.BODY_BYTES} bytes.")
        context.reserve(PER_BODY_BYTE * expected)
        if received < expected:
            context.reserve(PER_ARRIVING_BYTE * received)

    declared = int(request.headers.get("content-length", "").lstrip("0") or 0)
    make_room(declared, 0)
    body = bytearray()
    seconds = context.worker.settings.client_timeout
    try:
        async with asyncio.timeout(seconds):
            async for chunk in request.stream():
                body += chunk
                make_room(max(declared, len(body)), len(body))
    except TimeoutError:
        raise HttpError(408, f"The body did not arrive within {seconds:g} seconds.") from None
    except ClientDisconnect:
        raise ClientLeftError from None
    context.body_bytes = len(body)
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
