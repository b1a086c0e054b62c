"""Replies and events as JSON."""

import json
from collections.abc import Iterable
from typing import Any

import msgspec
from fastapi import Response

DONE = b"data: [DONE]\n\n"
_ENCODER = msgspec.json.Encoder()


def to_json(payload: Any) -> bytes:
    """On one line, with a space after each comma and colon."""
    return msgspec.json.format(_ENCODER.encode(payload), indent=0)


def encoded_one_by_one(items: Iterable[Any]) -> list[Any]:
    """For a list that may be huge: its items' objects are then never all in memory at once."""
    return [msgspec.Raw(_ENCODER.encode(item)) for item in items]


def json_response(payload: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(payload), status, headers, "application/json")


def event(payload: Any) -> bytes:
    """A server-sent event, in ASCII only: some clients break lines at a raw U+2028."""
    data = to_json(payload)
    if not data.isascii():
        data = json.dumps(msgspec.to_builtins(payload)).encode()
    return b"data: %b\n\n" % data
