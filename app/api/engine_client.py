"""A worker's end of its socket to the engine, and the requests that are on their way through it."""

import asyncio
import time
from typing import cast

from app.api import metrics
from app.api.wire import FrameReader, frame
from model.engine.client import EngineClient, Generation, Measurement, News, QueueFullError
from model.engine.completion import Completion
from model.engine.model_info import ModelInfo
from model.engine.request import Cancel, Request, StepOutput
from model.engine.stats import Stats
from model.errors import UserError

# A write costs as much as twenty tokens do. So a worker's streams take turns to write at most this often between them,
# with all the tokens that have come since. Only a fast card gets near that; first and last tokens never wait.
WRITES_A_SECOND = 4000
LONGEST_PAUSE = 0.025


class UnavailableError(UserError):
    """The engine has stopped, or the server is shutting down."""


class ClientLeftError(UserError):
    def __init__(self) -> None:
        super().__init__("The client has left.")


def count_unfinished(stats: Stats, sequences: int, error: Exception | None) -> None:
    """Those that the queue refused never began, and are not counted."""
    if not isinstance(error, QueueFullError):
        has_left = error is None or isinstance(error, ClientLeftError)
        stats.add(metrics.FINISHED, sequences, "abort" if has_left else "error")


class SocketClient(EngineClient["AsyncGeneration"], asyncio.Protocol):
    def __init__(self, stats: Stats) -> None:
        super().__init__()
        self.stats = stats
        self.model: asyncio.Future[ModelInfo] = asyncio.get_running_loop().create_future()  # the first message
        self.reader = FrameReader(ModelInfo)
        self.failure: UnavailableError | None = None
        self.waiting_to_write: list[AsyncGeneration] = []
        self.next_writes_at = 0.0
        self.timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.fail_all(UnavailableError("The engine has stopped before this request was done."))

    def fail_all(self, error: UnavailableError) -> None:
        """Ends every open generation, and all that come later."""
        self.failure = error
        for generation, _ in self.routes.values():
            generation.fail(error)
        for measurement in self.measurements.values():
            measurement.fail(error)

    def measure(self, measurement: Measurement) -> None:
        if self.failure:
            measurement.fail(self.failure)
        else:
            super().measure(measurement)

    def submit(self, generation: "AsyncGeneration") -> None:
        if self.failure:
            generation.fail(self.failure)
        else:
            super().submit(generation)

    def send(self, message: Request | Cancel) -> None:
        if not self.transport.is_closing():
            self.transport.write(frame(message))

    def data_received(self, data: bytes) -> None:
        for message in self.reader.feed(data):
            if isinstance(message, ModelInfo):  # nothing follows it until a request is sent
                self.model.set_result(message)
                self.reader = FrameReader(StepOutput)
            else:
                self.stats.add(metrics.GENERATED_TOKENS, self.deliver(message))
        if self.waiting_to_write and not self.timer:
            if (pause := self.next_writes_at - time.monotonic()) > 0:
                self.timer = asyncio.get_running_loop().call_later(pause, self._wake_writers)
            else:
                self._wake_writers()

    def _wake_writers(self) -> None:
        for generation in self.waiting_to_write:
            generation.wakeup.set()
        self.next_writes_at = time.monotonic() + min(len(self.waiting_to_write) / WRITES_A_SECOND, LONGEST_PAUSE)
        self.waiting_to_write = []
        self.timer = None


class AsyncGeneration(Generation):
    """A generation that a route can await. It also keeps the requests' metrics."""

    def __init__(self, client: SocketClient, request: Request, arrived_at: float, streamed: bool) -> None:
        super().__init__(request, client.model.result())
        self.client = client
        self.stats = client.stats
        self.arrived_at = arrived_at
        self.first_token_at: dict[Completion, float] = {}
        self.reads_every_token = streamed or self.has_stops
        # Tokens that came just before an error still count, or the reply would depend on how soon the worker woke.
        self.reads_before_failing = self.reads_every_token
        self.wakeup = asyncio.Event()
        self.error: Exception | None = None

    def notify(self, completion: Completion) -> None:
        is_first = completion not in self.first_token_at
        if is_first:
            if not self.first_token_at:
                self.stats.add(metrics.PROMPT_TOKENS, self.request.prompt_tokens)
            now = self.first_token_at[completion] = time.monotonic()
            self.stats.observe(metrics.FIRST_TOKEN, now - self.arrived_at)
        if completion.ending or (is_first and self.reads_every_token):
            self.wakeup.set()
        elif self.reads_every_token:
            self.client.waiting_to_write.append(self)

    def fail(self, error: Exception) -> None:
        self.error = error
        self.wakeup.set()

    async def next_news(self) -> News:
        news: News = []
        while not news:
            await self.wakeup.wait()
            self.wakeup.clear()
            if self.error:
                if not self.reads_before_failing or isinstance(self.error, ClientLeftError):
                    raise self.error
                self.reads_before_failing = False
                self.wakeup.set()
            news = self.take_news()
        for completion, _ in news:
            if completion.finish:
                self.client.cancel(self, [completion])  # the engine knows nothing of stops
                self._count_finished(completion)
        if not self.unfinished:
            self.stats.observe(metrics.LONGEST_OUTPUT, max(len(each.tokens) for each in self.completions))
        return news

    def _count_finished(self, completion: Completion) -> None:
        now = time.monotonic()
        decode_time = now - self.first_token_at[completion]
        tokens = len(completion.tokens)
        self.stats.add(metrics.FINISHED, label=completion.finish_reason)
        self.stats.observe(metrics.REQUEST_TIME, now - self.arrived_at)
        self.stats.observe(metrics.DECODE_TIME, decode_time)
        self.stats.observe(metrics.PROMPT_LENGTH, len(completion.prompt.tokens))
        self.stats.observe(metrics.OUTPUT_LENGTH, tokens)
        if tokens > 1:
            self.stats.observe(metrics.TOKEN_TIME, decode_time / (tokens - 1))

    def close(self) -> None:
        """Gives back whatever the engine still holds for this request."""
        if self.unfinished:
            self.client.cancel(self, self.completions)
            count_unfinished(self.stats, self.unfinished, self.error)
        self.error = None  # its traceback leads back here, and would keep the request alive until a collection
