"""Bursts of legal requests: what they may hold is bounded, the excess gets 429, and everything comes back."""

import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from app import limits
from tests.client import metric, post, wait_until
from tests.faults.wire import ENDLESS, ask, connect, load, request_bytes, wait_until_idle

IDS = b'{"max_tokens":1,"truncate_prompt_tokens":100,"prompt":[' + b"11," * (limits.BODY_BYTES // 3 - 30) + b"11]}"
MANY_SEQUENCES = {"prompt": [[1]] * 16, "n": 128, "max_tokens": 100, "ignore_eos": True}


@pytest.fixture(scope="module")
def running(serving):
    with serving("--workers=2") as running:
        yield running


def peak_megabytes(server):
    """The sum of each process's highest resident size so far."""
    children = psutil.Process(server.process.pid).children()
    statuses = (Path(f"/proc/{child.pid}/status").read_text() for child in children)
    return sum(int(re.search(r"VmHWM:\s+(\d+)", status)[1]) for status in statuses) / 1000


@contextlib.contextmanager
def bounded(running):
    server, http = running
    before = peak_megabytes(server)
    yield
    wait_until_idle(http)
    wait_until(lambda: metric(http, "gpt2:request_memory_bytes") == 0)
    assert peak_megabytes(server) - before < 500
    assert "Traceback" not in server.log.read_text()


def status_of(connection):
    with connection.makefile("rb") as reply:
        return int(reply.readline().split()[1])


def test_the_largest_bodies(running):
    server, _ = running
    data = request_bytes(IDS)

    def send(_):
        with connect(server) as connection:
            connection.sendall(data)
            return status_of(connection)

    with bounded(running), ThreadPoolExecutor(40) as pool:
        assert set(pool.map(send, range(40))) == {200, 429}


def test_small_bodies_that_ask_for_thousands_of_sequences(running):
    server, http = running
    refused = metric(http, "gpt2:requests_refused_total", reason="overloaded")
    with bounded(running), contextlib.ExitStack() as stack:
        for _ in range(388):
            stack.enter_context(ask(server, MANY_SEQUENCES, "/v1/completions"))
        wait_until(lambda: metric(http, "gpt2:requests_refused_total", reason="overloaded") > refused + 350)
        assert len(post(http, "/generate", prompt="Hello", max_tokens=2, ignore_eos=True)["token_ids"]) == 2


def test_a_large_body_is_refused_before_it_is_sent_while_there_is_no_room_for_it(running):
    server, http = running
    head = request_bytes(IDS, headers=["Expect: 100-continue"]).removesuffix(IDS)
    with bounded(running), ask(server, ENDLESS), connect(server) as uploader:
        wait_until(lambda: load(http)[0] > 0)
        uploader.sendall(head)
        assert status_of(uploader) == 429


def test_uploads_that_stall_keep_nobody_out(running):
    server, http = running
    head = request_bytes(IDS, headers=["Expect: 100-continue"]).removesuffix(IDS)
    with bounded(running), contextlib.ExitStack() as stack:
        for _ in range(100):
            uploader = stack.enter_context(connect(server))
            uploader.sendall(head)
            assert status_of(uploader) == 100
        assert post(http, "/tokenize", prompt=" a" * 500_000)["count"] == 500_000


def test_echoed_prompts_and_options_are_reserved_and_limited(running):
    server, http = running
    long_tokens = {"prompt": [35496] * 1000, "echo": True, "n": 128, "max_tokens": 1}  # of 128 bytes each
    refused = http.post("/generate", json=long_tokens | {"prompt": [35496] * 30_000, "sliding_window": True})
    assert refused.json()["error"]["param"] == "echo"
    with bounded(running), ask(server, long_tokens, receive_buffer=2048) as reader:
        assert status_of(reader) == 200
        assert metric(http, "gpt2:request_memory_bytes") > 3 * 10**8
    biased = ENDLESS | {"stream": True}
    reserved = []
    for biases in ({}, dict.fromkeys(map(str, range(4096)), 1)):
        with bounded(running), ask(server, biased | {"logit_bias": biases}, receive_buffer=2048) as reader:
            assert status_of(reader) == 200
            reserved.append(metric(http, "gpt2:request_memory_bytes"))
    assert reserved[1] - reserved[0] > 400_000


def test_large_heads_take_from_the_same_budget(serving):
    with serving("--request-memory=10") as (server, http), contextlib.ExitStack() as stack:
        for _ in range(20):
            connection = stack.enter_context(connect(server))
            with contextlib.suppress(ConnectionError):
                connection.sendall(b"GET /health HTTP/1.1\r\nX: ".ljust(900_000, b"x"))
        assert 0 < metric(http, "gpt2:request_memory_bytes") <= 10**7
        stack.close()
        wait_until(lambda: metric(http, "gpt2:request_memory_bytes") == 0)


def test_a_reply_that_is_not_being_read_stays_reserved(running):
    server, http = running
    with bounded(running), ask(server, {"inputs": "a1" * 150_000}, "/tokenize", receive_buffer=2048) as reader:
        assert status_of(reader) == 200
        assert metric(http, "gpt2:request_memory_bytes") > 10**7


def test_a_large_body_whose_client_has_left_is_not_tokenized_or_run(running):
    server, http = running
    read = metric(http, "vllm:prefix_cache_queries_total")
    body = json.dumps({"prompt": "one two " * 500_000, "truncate_prompt_tokens": 100}).encode()
    with bounded(running):
        with connect(server) as connection:
            connection.sendall(request_bytes(body, headers=["X-Request-Id: gone"]))
        wait_until(lambda: "request_id=gone route=/generate status=499" in server.log.read_text())
    assert metric(http, "vllm:prefix_cache_queries_total") == read


def test_a_small_request_takes_a_slot_from_sliding_ones(serving):
    with serving("--max-batch=4") as (server, http), contextlib.ExitStack() as stack:
        alone = post(http, "/generate", prompt="Hello", max_tokens=2, seed=1)
        stack.enter_context(ask(server, ENDLESS))
        wait_until(lambda: load(http)[0] == 4)
        for _ in range(3):  # one may come just as a window slides, and find a free slot
            assert post(http, "/generate", prompt="Hello", max_tokens=2, seed=1) == alone
        wait_until(lambda: metric(http, "vllm:num_preemptions_total") > 0)
