"""A refusal or a failure: its status, and how each dialect words it."""

import json
import re
from typing import NamedTuple, TypedDict

from fastapi import Request, Response
from starlette.exceptions import HTTPException

from app.api import metrics
from app.api.context import RequestContext, UnknownModelError, context_of
from app.api.engine_client import ClientLeftError, UnavailableError
from app.api.memory_budget import OutOfBudgetError
from app.flags import with_flags
from model.engine.client import QueueFullError
from model.errors import ContextLengthError, NotFiniteError, UserError

CLIENT_LEFT = 499  # for the log: nobody is there to receive it


class HttpError(UserError):
    """A refusal with a status of its own. Any other mistake of the client's is a 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class ErrorDetails(TypedDict):
    """`param` names the field that is at fault. `type` and `code` are OpenAI's."""

    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(TypedDict):
    error: ErrorDetails


class TgiErrorReply(TypedDict):
    """An error in TGI's dialect."""

    error: str
    error_type: str


class ErrorKind(NamedTuple):
    type: str
    code: str | None
    tgi_type: str
    metric_label: str


STATUSES = {
    ClientLeftError: CLIENT_LEFT,
    UnknownModelError: 404,
    QueueFullError: 429,
    OutOfBudgetError: 429,
    NotFiniteError: 500,
    UnavailableError: 503,
}
CODES: dict[type, str] = {ContextLengthError: "context_length_exceeded", UnknownModelError: "model_not_found"}
INVALID = ErrorKind("invalid_request_error", None, "validation", "invalid")
KINDS = {
    401: ErrorKind("authentication_error", "invalid_api_key", "validation", "unauthorized"),
    403: ErrorKind("permission_error", None, "validation", "unauthorized"),
    429: ErrorKind("overloaded_error", "rate_limit_exceeded", "overloaded", "overloaded"),
    500: ErrorKind("server_error", "not_finite", "generation", "unavailable"),
    503: ErrorKind("unavailable_error", None, "generation", "unavailable"),
}
HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1", "Connection": "close"},
}


def status_of(error: UserError) -> int:
    return error.status if isinstance(error, HttpError) else STATUSES.get(type(error), 400)


def error_json(context: RequestContext, error: UserError) -> str:
    """The message names the cause, and never repeats a prompt. It may repeat a name that is not valid Unicode."""
    context.error_status = status_of(error)
    kind = KINDS.get(context.error_status, INVALID)
    names = context.field_names
    message = re.sub(r"(?<=`)\w+(?=(\[\d+\])?`)", lambda match: names.get(match[0], match[0]), str(error))
    param = getattr(error, "param", None)
    if param != "tokenizer":
        message = with_flags(message, {"tokenizer"})
    body: ErrorReply | TgiErrorReply
    if context.is_tgi:
        body = {"error": message, "error_type": kind.tgi_type}
    else:
        code = CODES.get(type(error), kind.code)
        body = {"error": {"message": message, "type": kind.type, "param": names.get(param or "", param), "code": code}}
    return json.dumps(body)


def error_response(context: RequestContext, error: UserError) -> Response:
    status = status_of(error)
    if status != CLIENT_LEFT:
        context.engine.stats.add(metrics.REFUSED, label=KINDS.get(status, INVALID).metric_label)
    if context.is_tgi and status == 400:
        status = 422
    return Response(error_json(context, error), status, HEADERS.get(status), "application/json")


async def handle_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # from the router
        refusal = HttpError(error.status_code, f"{error.detail}. /docs lists the routes and their methods.")
        response = error_response(context_of(request), refusal)
        response.headers.update(error.headers or {})
        return response
    assert isinstance(error, UserError)
    return error_response(context_of(request), error.with_traceback(None))  # whose frames hold the body
