"""Too many clients, and clients that leave, stall or never finish."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from app.limits import HEAD_BYTES
from model import limits
from tests.client import metric, post, wait_until
from tests.faults.wire import ENDLESS, ask, connect, load, rest_of, wait_until_idle


@pytest.fixture(scope="module")
def small(serving):
    flags = ["--max-batch=8", "--max-queue=20", "--request-memory=9000", "--client-timeout=1", "--workers=2"]
    with serving(*flags) as running:
        yield running


@pytest.fixture(autouse=True)
def everything_comes_back(small):
    server, http = small
    yield
    wait_until_idle(http)
    assert len(post(http, "/generate", prompt="Hello", max_tokens=3, ignore_eos=True)["token_ids"]) == 3
    assert "Traceback" not in server.log.read_text()


def test_overload_fills_one_queue_for_all_workers_then_gets_429_while_health_answers(small):
    server, http = small
    hog = ask(server, ENDLESS)
    wait_until(lambda: load(http)[0] == 8)
    flood = [ask(server, ENDLESS | {"stream": bool(i % 2)}) for i in range(280)]
    wait_until(lambda: metric(http, "gpt2:requests_refused_total", reason="overloaded") >= 260)
    assert 20 <= load(http)[1] <= 21  # with the hog, once its window has slid
    assert http.get("/health").status_code == 200

    refused = http.post("/v1/completions", json={"prompt": "Hello", "stream": True})
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert http.post("/", json={"inputs": "Hello"}).json()["error_type"] == "overloaded"
    for connection in (*flood, hog):  # these leave while queued, or while waiting for a whole reply
        connection.close()


def test_a_small_request_does_not_wait_for_the_whole_of_a_huge_one(small):
    server, http = small
    huge = {"prompt": [[1]] * limits.PROMPTS, "n": 8, "max_tokens": 120, "ignore_eos": True}
    with ask(server, huge, "/v1/completions"):
        wait_until(lambda: load(http)[1] == 1)
        assert post(http, "/generate", prompt="Hello", max_tokens=2, ignore_eos=True)["finish_reason"] == "length"
        assert load(http)[1] == 1


def test_a_request_for_the_whole_cache_is_served_while_small_ones_never_let_up(serving):
    with serving("--max-batch=4", "--cache-tokens=1024") as (_, http), ThreadPoolExecutor(8) as pool:
        served = threading.Event()

        def pester():
            while not served.is_set():
                post(http, "/generate", prompt=[1], max_tokens=100, ignore_eos=True)

        others = [pool.submit(pester) for _ in range(8)]
        try:
            wait_until(lambda: load(http)[1] > 0)
            reply = post(http, "/generate", prompt=[2] * 1020, max_tokens=4, ignore_eos=True)
        finally:
            served.set()
        assert len(reply["token_ids"]) == 4
        assert [other.exception() for other in others] == [None] * 8


def test_a_client_that_stops_reading_is_dropped_and_others_go_on(small):
    server, http = small
    aborted = metric(http, "vllm:request_success_total", finished_reason="abort")
    with ask(server, ENDLESS | {"stream": True, "n": 4, "logprobs": 5}, receive_buffer=2048):
        wait_until(lambda: load(http)[0] == 4)
        assert post(http, "/generate", prompt="Hello", max_tokens=9, ignore_eos=True)["finish_reason"] == "length"
        wait_until(lambda: metric(http, "vllm:request_success_total", finished_reason="abort") == aborted + 4)


def test_requests_that_never_finish_are_closed(small):
    server, _ = small
    silent, half_a_head, half_a_body, gone = (connect(server) for _ in range(4))
    half_a_head.sendall(b"POST /generate HTTP/1.1\r\nHost: te")
    for connection in (half_a_body, gone):
        connection.sendall(b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n\r\n{")
    gone.close()
    assert rest_of(silent) == rest_of(half_a_head) == b""
    assert rest_of(half_a_body).startswith(b"HTTP/1.1 408")


def test_dribbling_does_not_extend_the_deadline(small):
    with connect(small[0]) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"POST /generate HTTP/1.1\r\nX: ")
        for _ in range(600):
            connection.sendall(b"x")
            time.sleep(0.1)


def test_an_endless_head_is_refused(small):
    connection = connect(small[0])
    connection.sendall(b"GET /health HTTP/1.1\r\nX: ".ljust(HEAD_BYTES + 1, b"x"))
    assert b"headers are over the limit" in rest_of(connection)
