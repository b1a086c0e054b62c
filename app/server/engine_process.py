"""The engine's own process: reads requests from the workers' sockets, runs steps, and writes back the outputs."""

import gc
import selectors
import socket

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

    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)
        self.socket.setblocking(False)
        self.reader = FrameReader(Request | Cancel)
        self.unsent = bytearray()


class EngineServer:
    """A worker joins by passing one end of a socket through `join_socket`. That descriptor is its client number."""

    def __init__(self, engine: Engine, join_socket: socket.socket, max_queue: int) -> None:
        self.engine = engine
        self.join_socket = join_socket
        self.max_queue = max_queue
        self.workers: dict[int, WorkerConnection] = {}
        self.selector = selectors.DefaultSelector()
        self.selector.register(join_socket, selectors.EVENT_READ)

    def run(self) -> None:
        gc.freeze()  # a collection that walked all of PyTorch would stall every stream
        engine = self.engine
        rested = False
        while True:
            engine.stats.add(HEARTBEAT)
            ready = self.selector.select(0 if engine.busy else IDLE_SECONDS)
            for key, events in ready:
                if key.fileobj is self.join_socket:
                    self._accept()
                elif events & selectors.EVENT_READ:
                    self._receive(key.fd)
                else:
                    self._send(key.fd, b"")
            if engine.busy:
                rested = False
                for client, output in engine.step().items():
                    self._send(client, frame(output))
            elif not ready and not rested:
                engine.rest()
                rested = True

    def _accept(self) -> None:
        _, [client], _, _ = socket.recv_fds(self.join_socket, 1, 1)
        self.workers[client] = WorkerConnection(client)
        self.selector.register(client, selectors.EVENT_READ)
        self._send(client, frame(self.engine.model))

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
                self.engine.submit(client, message, self.max_queue)
            else:
                self.engine.cancel(client, message.ids)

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
        self.engine.cancel(client)
        self.engine.outputs.pop(client, None)  # the next worker may get the same number
        self.selector.unregister(client)
        self.workers.pop(client).socket.close()
