"""Clients that speak HTTP in ways that are legal, and less usual."""

import contextlib
import io
import json
import socket
from http.client import HTTPResponse
from types import SimpleNamespace

import pytest

from app import limits
from tests.client import metric, post, wait_until
from tests.faults.wire import ENDLESS, connect, load, request_bytes, rest_of, wait_until_idle

BODY = {"prompt": "Hello", "max_tokens": 40, "ignore_eos": True, "seed": 1}
H2C = ["Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABkAAQCAAAAAAIAAAAA"]


@pytest.fixture(scope="module")
def running(serving):
    with serving() as (server, http):
        yield server, http, post(http, "/generate", **BODY)
        assert "Traceback" not in server.log.read_text()


def replies_in(data):
    """Each reply's body, as the standard library's client reads it."""

    class Unclosable(io.BytesIO):
        def close(self):
            pass

    file = Unclosable(data)
    bodies = []
    while file.tell() < len(data):
        reply = HTTPResponse(SimpleNamespace(makefile=lambda _: file))
        reply.begin()
        assert reply.status == 200
        bodies.append(reply.read())
    return bodies


def text_of(stream):
    *events, done = stream.decode().removesuffix("\n\n").split("\n\n")
    assert done == "data: [DONE]"
    return "".join(json.loads(event.removeprefix("data: "))["text"] for event in events)


@pytest.mark.parametrize("piece", [1, 10_000], ids=["a byte at a time", "whole"])
def test_an_offer_to_upgrade_is_ignored_and_the_connection_goes_on(running, piece):
    server, _, expected = running
    payload = json.dumps(BODY).encode()
    chunked = "\r\n".join(["POST /generate HTTP/1.1", "Transfer-Encoding: chunked", *H2C, "", ""]).encode()
    chunked += b"%x\r\n%b\r\n0\r\n\r\n" % (len(payload), payload)
    data = request_bytes(BODY, headers=H2C) + chunked + request_bytes(BODY, headers=["Connection: close"])
    connection = connect(server)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for start in range(0, len(data), piece):
        connection.sendall(data[start : start + piece])
    assert [json.loads(body) for body in replies_in(rest_of(connection))] == [expected] * 3


def test_a_stream_to_an_http_1_0_client_is_not_chunked(running):
    server, _, expected = running
    connection = connect(server)
    connection.sendall(request_bytes(BODY | {"stream": True}, version="1.0"))
    head, _, stream = rest_of(connection).partition(b"\r\n\r\n")
    assert b"chunked" not in head
    assert text_of(stream) == expected["text"]


@pytest.mark.parametrize("version", ["1.0", "1.1"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_half_closes_gets_its_reply(running, stream, version):
    server, _, expected = running
    connection = connect(server)
    connection.sendall(request_bytes(BODY | {"stream": stream}, version=version))
    connection.shutdown(socket.SHUT_WR)
    reply = rest_of(connection)
    assert reply.startswith(b"HTTP/1.1 200 OK\r\n")
    [body] = replies_in(reply)
    assert (text_of(body) if stream else json.loads(body)["text"]) == expected["text"]


@pytest.mark.parametrize("how", ["half-closes", "pipelines", "pipelines a large body"])
def test_a_client_that_leaves_is_noticed_whatever_it_did_before(running, how):
    server, http, _ = running
    aborted = metric(http, "vllm:request_success_total", finished_reason="abort")
    with connect(server) as connection:
        connection.sendall(request_bytes(ENDLESS))
        wait_until(lambda: load(http)[0] == 8)
        if how == "half-closes":
            connection.shutdown(socket.SHUT_WR)
        else:
            connection.sendall(request_bytes(ENDLESS | {"prompt": "a" * (100_000 if "large" in how else 1)}))
        assert connection.recv(100).startswith(b"H")  # so that no unread byte makes the kernel send a reset
    wait_until_idle(http)
    assert metric(http, "vllm:request_success_total", finished_reason="abort") == aborted + 8


def test_a_long_pipeline_is_answered_in_order_up_to_the_limit(running):
    server, _, _ = running
    connection = connect(server)
    connection.sendall(b"".join(request_bytes({"prompt": "a", "max_tokens": 1, "seed": seed}) for seed in range(40)))
    reply = rest_of(connection)
    assert [json.loads(body)["seed"] for body in replies_in(reply)] == list(range(limits.PIPELINED + 1))
    assert reply.count(b"connection: close") == 1


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (request_bytes(BODY, headers=["a: b"] * limits.HEADERS), b"256 headers"),
        (
            b"POST /generate HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n0\r\nA: ".ljust(
                2 * limits.HEAD_BYTES, b"x"
            ),
            b"over the limit",
        ),
        (b"POST /generate HTTP/1.0\r\nContent-Length: " + b"0" * 5000 + b"\r\n\r\n", b"not valid JSON"),
        (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", b"no proxy"),
        (b"\x16\x03\x01", b"not HTTP"),
    ],
    ids=["headers", "trailers", "zeros", "CONNECT", "TLS"],
)
def test_what_is_not_a_request_for_us_is_refused(running, data, cause):
    with connect(running[0]) as connection:
        with contextlib.suppress(ConnectionError):  # it may refuse before all is sent
            connection.sendall(data)
        reply = b""
        while cause not in reply and (piece := connection.recv(1000)):
            reply += piece
    assert reply.startswith(b"HTTP/1.1 400")
    assert cause in reply
