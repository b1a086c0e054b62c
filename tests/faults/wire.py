"""Clients that misbehave, on bare sockets."""

import json
import socket
from urllib.parse import urlsplit

from tests.client import metric, wait_until

# Minutes of work even for a tiny model: it ends only when something ends it.
ENDLESS = {"prompt": [1], "max_tokens": 32_000, "sliding_window": True, "ignore_eos": True, "n": 8}


def connect(server, receive_buffer=None):
    connection = socket.socket()
    connection.settimeout(60)
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.connect(("127.0.0.1", urlsplit(server.url).port))
    return connection


def request_bytes(body, path="/generate", headers=(), version="1.1"):
    payload = body if isinstance(body, bytes) else json.dumps(body).encode()
    lines = [f"POST {path} HTTP/{version}", "Host: localhost", f"Content-Length: {len(payload)}", *headers]
    return "\r\n".join([*lines, "", ""]).encode() + payload


def ask(server, body, path="/generate", **how):
    """Sends a request, and reads nothing."""
    connection = connect(server, **how)
    connection.sendall(request_bytes(body, path, ["Connection: close"]))
    return connection


def rest_of(connection):
    with connection, connection.makefile("rb") as reply:
        return reply.read()


def load(http):
    names = "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"
    return [metric(http, f"vllm:{name}") for name in names]


def wait_until_idle(http):
    wait_until(lambda: load(http) == [0, 0, 0])
