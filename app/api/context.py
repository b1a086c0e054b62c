"""What a worker's routes share, and what the middleware and a route know about one request."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, TypeVar

from fastapi import Query, Request
from starlette.types import Receive

from app.api.engine_client import AsyncGeneration, ClientLeftError, SocketClient
from app.api.memory_budget import PER_REQUEST, MemoryBudget, MemoryReservation
from app.api.metrics import ServerStats
from app.settings import ServerSettings
from model.engine.client import Usage
from model.engine.model_info import ModelInfo
from model.errors import ParameterError

ModelQuery = Annotated[str | None, Query(alias="model", description="Which model. By default the first.")]
Result = TypeVar("Result")

BYTES_PER_UNIT = 16  # this many bytes of JSON take about as long as tokenizing one character
LARGE = 4096  # characters or tokens. Work on more than this goes to a thread, so that other streams flow on


@dataclass
class WorkerState:
    settings: ServerSettings
    engines: list[SocketClient]  # one for each model
    budget: MemoryBudget
    stats: ServerStats
    bound_address: str
    draining: bool = False
    open_requests: int = 0

    @property
    def models(self) -> list[ModelInfo]:
        return [engine.model.result() for engine in self.engines]

    @property
    def has_lost_engine(self) -> bool:
        return any(engine.failure for engine in self.engines)


class UnknownModelError(ParameterError):
    """A request names a model that is not among those served."""


@dataclass
class RequestContext:
    worker: WorkerState
    engine: SocketClient  # that of the request's model: the first, until `select_model`
    id: str
    arrived_at: float
    memory: MemoryReservation
    is_tgi: bool  # errors are worded for TGI's clients
    field_names: dict[str, str] = field(default_factory=dict)  # the dialect's, where they differ from the library's
    tenant: bytes = b""
    body_bytes: int = 0
    generation: AsyncGeneration | None = None
    usage: Usage | None = None  # of a request that has no generation
    error_status: int | None = None

    @property
    def model(self) -> ModelInfo:
        return self.engine.model.result()

    def select_model(self, name: str | None) -> ModelInfo:
        """With one model, any name will do. With several, no name means the first."""
        names = [model.name for model in self.worker.models]
        if name in names:
            self.engine = self.worker.engines[names.index(name)]
        elif name and len(names) > 1:
            raise UnknownModelError(f"`model` is none of those that are served: {', '.join(names)}.", "model")
        return self.model

    def reserve(self, size: int) -> None:
        """Sets aside this many bytes, in place of what the request had. Raises OutOfBudgetError."""
        self.memory.resize(PER_REQUEST + size)


def context_of(request: Request) -> RequestContext:
    context: RequestContext = request.scope["context"]
    return context


def watch_for_disconnect(receive: Receive, fail: Callable[[Exception], None]) -> asyncio.Task[None]:
    """Calls `fail` if the client leaves, until the task is cancelled. The body must have been read."""

    async def watch() -> None:
        await receive()  # after the body, nothing else can come
        fail(ClientLeftError())

    return asyncio.create_task(watch())


async def in_thread_if_large(request: Request, size: int, work: Callable[[], Result]) -> Result:
    if size <= LARGE:
        return work()
    if await request.is_disconnected():
        raise ClientLeftError
    return await asyncio.to_thread(work)
