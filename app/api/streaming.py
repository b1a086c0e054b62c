"""Runs a generation for a route, and writes the whole reply or the stream. It is the same in every dialect."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial

from fastapi import Request, Response
from starlette.types import Receive, Scope, Send

from app.api.context import BYTES_PER_UNIT, LARGE, context_of, in_thread_if_large, watch_for_disconnect
from app.api.encoding import DONE
from app.api.engine_client import AsyncGeneration
from app.api.errors import error_json
from app.api.memory_budget import PER_GRAMMAR, PER_KEPT_BYTE, bytes_to_generate
from model.engine import request as engine
from model.engine.client import Generation, News
from model.engine.grammars import constraint_of
from model.engine.prepare import prepare, size_of
from model.errors import UserError
from model.sampling_params import SamplingParams

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class Formatter(ABC):
    """How a dialect writes the results of one generation."""

    held_bytes = 0  # of the request's own text, if it keeps any

    @abstractmethod
    def whole(self, generation: Generation) -> Response: ...

    @abstractmethod
    def events(self, generation: Generation, news: News) -> list[bytes]:
        """One event for each new token. The last token's carries the finish; with no token, that stands alone."""

    def closing(self, generation: Generation) -> bytes:
        return DONE


async def prepare_request(
    request: Request,
    prompts: Sequence[str | list[int]],
    params: SamplingParams,
    streamed: bool,
    start_tokens: bool = True,
) -> engine.Request:
    context = context_of(request)
    work = partial(
        prepare,
        prompts,
        params,
        context.model,
        streamed=streamed,
        tenant=context.tenant,
        start_tokens=start_tokens,
    )
    size = sum(map(len, prompts)) + context.body_bytes // BYTES_PER_UNIT
    if constraint_of(params) or params.bad_words:  # a short pattern can take long to check
        size += LARGE
    return await in_thread_if_large(request, size, work)


class GenerationResponse(Response):
    """Sends nothing until the engine has answered, so a refusal still gets its own status."""

    def __init__(self, request: Request, prepared: engine.Request, formatter: Formatter, streamed: bool) -> None:
        self.context = context_of(request)
        self.prepared = prepared
        self.formatter = formatter
        self.streamed = streamed
        self.background = None
        self.size = size_of(prepared, self.context.model)
        running = min(self.size.sequences, self.context.model.max_batch)
        grammars = PER_GRAMMAR * running if prepared.grammar else 0
        self.context.reserve(
            grammars + bytes_to_generate(self.size) + formatter.held_bytes + PER_KEPT_BYTE * self.context.body_bytes
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        client = self.context.engine
        generation = AsyncGeneration(client, self.prepared, self.context.arrived_at, self.streamed)
        self.context.generation = generation
        watcher = watch_for_disconnect(receive, generation.fail)
        try:
            client.submit(generation)
            if self.streamed:
                await self._stream(generation, send)
                return
            while generation.unfinished:
                await generation.next_news()
        finally:
            watcher.cancel()
            generation.close()
        size = generation.usage().total_tokens + self.size.entries + self.size.echoed // BYTES_PER_UNIT
        response = await in_thread_if_large(Request(scope, receive), size, partial(self.formatter.whole, generation))
        await response(scope, receive, send)

    async def _stream(self, generation: AsyncGeneration, send: Send) -> None:
        news = await generation.next_news()
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        try:
            while True:
                data = b"".join(await self._events(generation, news))
                if not generation.unfinished:
                    data += self.formatter.closing(generation)
                    break
                await send({"type": "http.response.body", "body": data, "more_body": True})
                news = await generation.next_news()
        except UserError as error:
            data = f"data: {error_json(self.context, error)}\n\n".encode()
        await send({"type": "http.response.body", "body": data})

    async def _events(self, generation: Generation, news: News) -> list[bytes]:
        # Tokens usually trickle in, so it takes a great many to be worth a thread at every write.
        if self.size.written + self.size.entries + self.size.echoed // BYTES_PER_UNIT > 16 * LARGE:
            return await asyncio.to_thread(self.formatter.events, generation, news)
        return self.formatter.events(generation, news)
