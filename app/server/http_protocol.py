"""uvicorn's HTTP connection, with what it lacks.

- Limits on a request's head, in size and in time, and on pipelining.
- An offer to upgrade, such as `Upgrade: h2c`, is ignored. uvicorn would drop the request's body.
- A stream to an HTTP/1.0 client is not chunked.
- A client that half-closes gets its reply, and one that has left is noticed.
"""

import asyncio
import socket
from collections import deque
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from app import limits
from app.api.memory_budget import MemoryBudget, MemoryReservation, OutOfBudgetError

ORDINARY_HEAD_BYTES = 16_384  # a larger head takes from the memory budget
REPLY_START = b"HTTP/1.1 "
CHECK_SECONDS = 0.1


class EarlyStart:
    """Stands in for the transport of a reply whose first bytes may be sent before the rest is known.

    A client that has half-closed looks just like one that has left. Only writing tells them apart: the one that has
    left answers with a reset. Every reply starts with the same nine bytes, so those can be spent on asking.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        self.sent = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self.transport, name)

    def send_one_byte(self) -> None:
        if self.sent < len(REPLY_START):
            self.transport.write(REPLY_START[self.sent : self.sent + 1])
            self.sent += 1

    def write(self, data: bytes) -> None:
        self.transport.write(data[self.sent :])
        self.sent = 0


def _end_reply_by_closing(cycle: RequestResponseCycle) -> None:
    """For HTTP/1.0, which has no chunks."""
    send = cycle.send

    async def send_unframed(message: Any) -> None:
        cycle.chunked_encoding = False
        cycle.expected_content_length = len(message.get("body", b""))
        await send(message)

    cycle.send = send_unframed  # type: ignore[method-assign]


class HttpProtocol(HttpToolsProtocol):
    client_timeout: float
    budget: MemoryBudget

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.open_cycles: deque[RequestResponseCycle] = deque()  # the one being answered, then the pipelined ones
        self.head_bytes = 0  # received since the last piece of a body: a head, or the trailers after chunks
        self.in_head = False
        self.head_memory = MemoryReservation(self.budget)
        self.head_timer: asyncio.TimerHandle | None = None
        self.reset_timer: asyncio.TimerHandle | None = None
        self.is_last_request = False  # nothing more will be read
        self._start_head_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in (self.head_timer, self.reset_timer):
            if timer:
                timer.cancel()
        for cycle in self.open_cycles:  # uvicorn tells only the newest
            cycle.disconnected = True
            cycle.message_event.set()
        self.head_memory.release()
        super().connection_lost(exc)

    # Reading.

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self.head_bytes += len(data)
        while data and not self.is_last_request:
            data = self._parse(data)
        if not self.open_cycles:
            self._start_head_timer()
        if not self.transport.is_closing() and not self.is_last_request:
            self._limit_head(self.head_bytes)

    def _parse(self, data: bytes) -> bytes:
        """Returns what is still to be parsed."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            if self.parser.get_method() != b"CONNECT":
                return self._head_without_upgrade() + data[upgrade.args[0] :]
            self.send_400_response("This server is no proxy.")
        except httptools.HttpParserError:
            if not self.is_last_request:
                too_many = len(self.headers or ()) >= limits.HEADERS
                self.send_400_response(
                    f"A request may have {limits.HEADERS} headers." if too_many else "This is not HTTP."
                )
        return b""

    def _head_without_upgrade(self) -> bytes:
        """The parser has stopped before the body. A new one gets the request again, without the offer."""
        parser = self.parser
        lines = [b"%b %b HTTP/%b" % (parser.get_method(), self.url, parser.get_http_version().encode())]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        return b"\r\n".join([*lines, b"", b""])

    def on_message_begin(self) -> None:
        if len(self.open_cycles) > limits.PIPELINED:
            self.is_last_request = True
            self.open_cycles[-1].keep_alive = False  # which tells the client to send the rest again
            raise httptools.HttpParserError  # the way to stop the parser
        self.in_head = True
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= limits.HEADERS:
            raise httptools.HttpParserError
        if self.in_head:  # trailers are dropped
            super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self.in_head = False
        self.head_bytes = 0
        self._limit_head(len(self.url) + sum(len(name) + len(value) for name, value in self.headers))
        if self.transport.is_closing():
            self.is_last_request = True
            raise httptools.HttpParserError
        if self.head_timer:
            self.head_timer.cancel()
            self.head_timer = None
        super().on_headers_complete()
        self.open_cycles.append(self.cycle)
        if self.scope["http_version"] == "1.0":
            _end_reply_by_closing(self.cycle)
        if len(self.open_cycles) > 1:  # uvicorn stops reading, so it would not see the client leave
            self._watch_for_reset()

    def on_body(self, body: bytes) -> None:
        self.head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self.head_bytes = 0
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _start_head_timer(self) -> None:
        """While no route is at work, nothing else would notice a client that dribbles bytes, or sends none."""
        self.head_timer = self.head_timer or self.loop.call_later(self.client_timeout, self.transport.close)

    def _limit_head(self, size: int) -> None:
        if size > limits.HEAD_BYTES:
            self.send_400_response(f"The request's headers are over the limit of {limits.HEAD_BYTES} bytes.")
        elif size > ORDINARY_HEAD_BYTES:
            try:
                self.head_memory.resize(max(self.head_memory.size, 3 * size * (1 + len(self.open_cycles))))
            except OutOfBudgetError:
                self.transport.write(
                    REPLY_START + b"429 Too Many Requests\r\nretry-after: 1\r\nconnection: close\r\n\r\n"
                )
                self.transport.close()

    # The end of a request, or of the client.

    def on_response_complete(self) -> None:
        self.open_cycles.popleft()
        if not self.open_cycles:
            self.head_memory.release()
            if self.is_last_request:
                self.transport.close()
        super().on_response_complete()

    def eof_received(self) -> bool:  # type: ignore[override]
        """True keeps the connection open for the replies."""
        self.is_last_request = True
        if not self.open_cycles or self.open_cycles[0].more_body:
            return False
        self._watch_for_reset()
        return True

    def _watch_for_reset(self) -> None:
        if self.reset_timer:
            self.reset_timer.cancel()
        self._check_for_reset(checks=0)

    def _check_for_reset(self, checks: int) -> None:
        if not self.open_cycles or self.transport.is_closing():
            return
        cycle = self.open_cycles[0]
        if not cycle.response_started and checks.bit_count() <= 1:  # ever more seldom, so that the bytes last
            if not isinstance(cycle.transport, EarlyStart):
                cycle.transport = EarlyStart(self.transport)  # type: ignore[assignment]
            cycle.transport.send_one_byte()  # type: ignore[attr-defined]
        if self.transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self.transport.abort()
        else:
            self.reset_timer = self.loop.call_later(CHECK_SECONDS, self._check_for_reset, checks + 1)
