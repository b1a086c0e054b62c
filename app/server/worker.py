"""An HTTP worker's process: joins the engine, serves, and drains on SIGTERM."""

import asyncio
import contextlib
import gc
import resource
import signal
import socket
from collections.abc import Iterator

import uvicorn
import uvloop

from app.api.app import create_app
from app.api.context import WorkerState
from app.api.engine_client import SocketClient, UnavailableError
from app.api.memory_budget import MemoryBudget
from app.api.metrics import WORKER_HEARTBEAT, ServerStats
from app.logs import log
from app.server.http_protocol import HttpProtocol
from app.settings import ServerSettings
from model.engine.stats import Stats
from model.errors import UserError
from model.tokenizers.chat_template import load_renderer

KEEP_ALIVE_SECONDS = 95  # longer than proxies keep an idle connection, so that it is they who close it
BACKLOG = 4096
FILES_IF_UNLIMITED = 10_240


class Server(uvicorn.Server):
    """Where uvicorn would close the port at once, this keeps it open to say that the server is shutting down."""

    def __init__(self, state: WorkerState, stats: Stats) -> None:
        HttpProtocol.client_timeout = state.settings.client_timeout
        HttpProtocol.budget = state.budget
        config = uvicorn.Config(
            create_app(state),
            http=HttpProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=1,
        )
        super().__init__(config)
        self.state = state
        self.stats = stats

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self.drain)
        yield

    def drain(self) -> None:
        if not self.state.draining:
            self.state.draining = True
            error = UnavailableError("The server shut down before this request was done.")
            for engine in self.state.engines:
                asyncio.get_running_loop().call_later(self.state.settings.grace_seconds, engine.fail_all, error)

    async def on_tick(self, counter: int) -> bool:
        """True to exit. A worker that has lost the engine exits too, and the supervisor decides what follows."""
        state = self.state
        self.stats.add(WORKER_HEARTBEAT)
        if state.has_lost_engine or (state.draining and not state.open_requests and not self._has_unsent_bytes()):
            return True
        return await super().on_tick(counter)

    def _has_unsent_bytes(self) -> bool:
        return any(connection.transport.get_write_buffer_size() for connection in self.server_state.connections)


async def _join_engine(join_socket: socket.socket, model: int, stats: Stats) -> SocketClient:
    client = SocketClient(stats)
    ours, theirs = socket.socketpair()
    with theirs:
        socket.send_fds(join_socket, [str(model).encode()], [theirs.fileno()])
    await asyncio.get_running_loop().create_connection(lambda: client, sock=ours)
    return client


def _listen(listener: socket.socket, announce: bool) -> None:
    host, port = listener.getsockname()[:2]
    try:
        listener.listen(BACKLOG)
    except OSError:
        raise UserError(f"Port {port} was taken while the model loaded: choose another --port.") from None
    if announce:
        log.info("Serving on http://%s:%d", f"[{host}]" if ":" in host else host, port)


def run_worker(
    settings: ServerSettings, listener: socket.socket, join_socket: socket.socket, stats: ServerStats, number: int
) -> None:
    async def serve() -> None:
        engines: list[SocketClient] = []
        for model_number, model_stats in enumerate(stats.requests):
            engine = await _join_engine(join_socket, model_number, model_stats[number])
            model = await engine.model
            model.share_vocabulary([earlier.model.result() for earlier in engines])
            if model.tokenizer and model.tokenizer.chat_template:  # both are made now, so that no request waits
                load_renderer()
            engines.append(engine)
        budget = MemoryBudget(settings.request_memory * 10**6, stats.workers[number], stats.workers)
        server = Server(WorkerState(settings, engines, budget, stats, listener.getsockname()[0]), stats.workers[number])
        gc.freeze()  # so that no collection has to walk the vocabulary and the libraries
        _listen(listener, announce=number == 0)
        await server.serve([listener])

    # A full queue takes more connections than the usual soft limit of 1,024 files.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(soft, FILES_IF_UNLIMITED) if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    uvloop.run(serve())
