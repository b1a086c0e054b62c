"""The engines' own process: reads requests from the workers' sockets, runs steps, and writes back the outputs."""

import gc
import selectors
import socket
import time

from app.api.wire import FrameReader, frame
from app.logs import log
from model.engine.engine import Engine
from model.engine.request import Cancel, Request
from model.engine.stats import HEARTBEAT
from model.engine.thread import IDLE_SECONDS

READ_BYTES = 1 << 18
MOST_UNSENT_BYTES = 64 << 20  # a worker that falls this far behind is dropped


class WorkerConnection:
    """It never blocks, so a worker that has stopped reading holds up nobody else."""

    def __init__(self, descriptor: int, engine: Engine) -> None:
        self.engine = engine
        self.socket = socket.socket(fileno=descriptor)
        self.socket.setblocking(False)
        self.reader = FrameReader(Request | Cancel)
        self.unsent = bytearray()


class Turns:
    """Shares the device's time evenly among the models that have work, however long their steps take."""

    def __init__(self, engines: list[Engine]) -> None:
        self.used = dict.fromkeys(engines, 0.0)  # seconds
        self.clock = 0.0  # what the engine had used whose turn it last was

    def next(self) -> Engine | None:
        return min((engine for engine in self.used if engine.busy), key=self.used.__getitem__, default=None)

    def charge(self, engine: Engine, seconds: float) -> None:
        self.clock = max(self.clock, self.used[engine])  # being idle earns nothing
        self.used[engine] = self.clock + seconds


class EngineServer:
    """A worker joins each model by passing one end of a socket, with the model's number, through `join_socket`.

    That descriptor is then its client number.
    """

    def __init__(self, engines: list[Engine], join_socket: socket.socket, max_queue: int) -> None:
        self.engines = engines
        self.join_socket = join_socket
        self.max_queue = max_queue
        self.workers: dict[int, WorkerConnection] = {}
        self.turns = Turns(engines)
        self.idle_since = dict.fromkeys(engines, 0.0)  # for those that have yet to give their memory back
        self.selector = selectors.DefaultSelector()
        self.selector.register(join_socket, selectors.EVENT_READ)

    def run(self) -> None:
        gc.freeze()  # a collection that walked all of PyTorch would stall every stream
        engine = None
        while True:
            self.engines[0].stats.add(HEARTBEAT)
            for key, events in self.selector.select(0 if engine else IDLE_SECONDS):
                if key.fileobj is self.join_socket:
                    self._accept()
                elif events & selectors.EVENT_READ:
                    self._receive(key.fd)
                else:
                    self._send(key.fd, b"")
            now = time.monotonic()
            if engine := self.turns.next():
                for client, output in engine.step().items():
                    self._send(client, frame(output))
                self.idle_since[engine] = time.monotonic()
                self.turns.charge(engine, self.idle_since[engine] - now)
            self._rest_idle_engines(now)

    def _rest_idle_engines(self, now: float) -> None:
        for engine, since in list(self.idle_since.items()):
            if now - since >= IDLE_SECONDS and not engine.busy:
                engine.rest()
                del self.idle_since[engine]

    def _accept(self) -> None:
        model, [client], _, _ = socket.recv_fds(self.join_socket, 16, 1)
        worker = self.workers[client] = WorkerConnection(client, self.engines[int(model)])
        self.selector.register(client, selectors.EVENT_READ)
        self._send(client, frame(worker.engine.model))

    def _receive(self, client: int) -> None:
        worker = self.workers[client]
        try:
            data = worker.socket.recv(READ_BYTES)
        except ConnectionError:
            data = b""
        if not data:
            self._drop(client)
        for message in worker.reader.feed(data):
            if isinstance(message, Request):
                worker.engine.submit(client, message, self.max_queue)
            else:
                worker.engine.cancel(client, message.ids)

    def _send(self, client: int, data: bytes) -> None:
        """Sends what the socket has room for, and asks to be told when it has room for the rest."""
        worker = self.workers[client]
        was_behind = bool(worker.unsent)
        worker.unsent += data
        try:
            del worker.unsent[: worker.socket.send(worker.unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._drop(client)
            return
        if len(worker.unsent) > MOST_UNSENT_BYTES:
            log.warning("An HTTP worker has stopped reading from the engine, so its requests are dropped.")
            self._drop(client)
        elif bool(worker.unsent) != was_behind:
            self.selector.modify(client, selectors.EVENT_READ | (selectors.EVENT_WRITE if worker.unsent else 0))

    def _drop(self, client: int) -> None:
        worker = self.workers.pop(client)
        worker.engine.cancel(client)
        worker.engine.outputs.pop(client, None)  # the next worker may get the same number
        self.selector.unregister(client)
        worker.socket.close()
