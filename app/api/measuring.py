"""Runs the texts of a request that scores, embeds or classifies, within the limits and the memory budget."""

import asyncio
import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, ClassVar, NamedTuple

from fastapi import Request, Response
from pydantic import Field

from app.api import metrics
from app.api.body import RequestBody
from app.api.context import RequestContext, context_of, in_thread_if_large, watch_for_disconnect
from app.api.engine_client import ClientLeftError, count_unfinished
from app.api.memory_budget import PER_BODY_BYTE, PER_KEPT_BYTE, PER_PROMPT_TOKEN, PER_SEQUENCE
from app.limits import BODY_BYTES
from model import limits
from model.engine.client import Measurement, Usage
from model.engine.request import Prompt
from model.engine.tasks import MeasureTask, Outcome, request_for
from model.errors import ParameterError, UserError
from model.validation import Text

READ_TIMES = 3  # a token is held by its task, and by two windows at most
PER_CHARACTER = 8  # bytes, for the copies of a text with its context
PER_ENTRY = 100  # bytes, for one number or short string of a reply, as an object and as JSON
ENTRIES_PER_UNIT = 4  # this many take about as long to write as one character takes to tokenize


class MeasureBody(RequestBody):
    cache_salt: Text = Field(default="", max_length=1024, description="As in /generate.")

    unsupported: ClassVar = {"priority": 0, "stream": None}


class Prepared(NamedTuple):
    tasks: list[MeasureTask[Any]]
    windows: list[list[Prompt]]  # for each task
    tokens: int
    entries: int


def check_count(texts: object, field: str) -> None:
    """So that a million items are not even looked at. A longer list of token ids is one text."""
    if isinstance(texts, list) and not (texts and (len(texts) <= limits.TEXTS or isinstance(texts[0], int))):
        raise ParameterError(f"`{field}` should hold 1 to {limits.TEXTS} texts.", field)


def _prepare(tasks: Iterator[MeasureTask[Outcome]]) -> Prepared:
    taken = []
    tokens = 0
    for task in tasks:
        tokens += task.token_count
        if tokens > limits.TOKENS:
            message = f"The texts come to over {limits.TOKENS} tokens, which is the limit: split the request."
            raise ParameterError(message, "text")
        taken.append(task)
    return Prepared(taken, [list(task.windows()) for task in taken], tokens, sum(task.entries() for task in taken))


async def respond(
    request: Request,
    body: MeasureBody,
    tasks: Iterator[MeasureTask[Outcome]],
    characters: int,
    write: Callable[[Iterator[Outcome], Usage], Response],
) -> Response:
    """`tasks` makes at least one task, of `characters` characters or token ids in all. `write` makes the reply."""
    context = context_of(request)
    if characters > BODY_BYTES:  # a context counts for each text that shares it
        raise ParameterError(f"The texts come to over {BODY_BYTES} characters: split the request.", "text")
    most_read = READ_TIMES * min(characters, limits.TOKENS)
    context.reserve(PER_BODY_BYTE * context.body_bytes + PER_PROMPT_TOKEN * most_read)
    prepared = await in_thread_if_large(request, characters, lambda: _prepare(tasks))
    windows = [window for own in prepared.windows for window in own]
    read = prepared.tokens + sum(len(window.tokens) for window in windows)
    texts = PER_KEPT_BYTE * context.body_bytes + PER_CHARACTER * characters + PER_PROMPT_TOKEN * read
    context.reserve(texts + PER_SEQUENCE * len(windows) + PER_ENTRY * prepared.entries)

    tenant = context.tenant + body.cache_salt.encode()
    try:
        results = await _measure(request, Measurement(request_for(windows, prepared.tasks[0].measure, tenant)))
        response = await _write_reply(request, prepared, iter(results), characters, write)
    except UserError as error:
        count_unfinished(context.engine.stats, len(prepared.tasks), error)
        raise
    _count_finished(context, prepared.tasks)
    return response


def _count_finished(context: RequestContext, tasks: list[MeasureTask[Any]]) -> None:
    """Each text counts as a sequence that ended with `stop`, as in vLLM."""
    stats = context.engine.stats
    stats.add(metrics.FINISHED, len(tasks), "stop")
    stats.observe(metrics.REQUEST_TIME, time.monotonic() - context.arrived_at, len(tasks))
    for task in tasks:
        stats.observe(metrics.PROMPT_LENGTH, task.token_count)


async def _write_reply(
    request: Request,
    prepared: Prepared,
    results: Iterator[bytes],
    characters: int,
    write: Callable[[Iterator[Outcome], Usage], Response],
) -> Response:
    context = context_of(request)
    usage = context.usage = Usage(prepared.tokens, 0, prepared.tokens)
    context.engine.stats.add(metrics.PROMPT_TOKENS, prepared.tokens)
    pairs = zip(prepared.tasks, prepared.windows, strict=True)
    outcomes = (task.finish(islice(results, len(own))) for task, own in pairs)
    size = characters + prepared.entries // ENTRIES_PER_UNIT
    return await in_thread_if_large(request, size, lambda: write(outcomes, usage))


async def _measure(request: Request, measurement: Measurement) -> list[bytes]:
    client = context_of(request).engine
    if await request.is_disconnected():
        raise ClientLeftError
    watcher = watch_for_disconnect(request.receive, measurement.fail)
    try:
        client.measure(measurement)
        return await asyncio.wrap_future(measurement.done)
    finally:
        watcher.cancel()
        client.cancel_measurement(measurement)
        del measurement.done  # an error's traceback leads back here, and would keep the request until a collection
