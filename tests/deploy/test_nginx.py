"""Real replicas behind real nginx, with only the addresses in our configuration changed."""

import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from app import limits
from tests.client import generate, metric, wait_until
from tests.deploy.programs import DEPLOY, daemon, free_addresses

CLIENTS = 4


@contextlib.contextmanager
def balancer(folder, first, second):
    [address] = free_addresses(1)
    site = (DEPLOY / "nginx.conf").read_text()
    for port, actual in {"8080": address, "8001": first, "8002": second}.items():
        assert site.count(f"127.0.0.1:{port}") == 1
        site = site.replace(f"127.0.0.1:{port}", actual)
    paths = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    main = f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {paths}\n{site} }}"
    (folder / "nginx.conf").write_text(main)
    with (
        daemon(address, "nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"),
        httpx.Client(base_url=f"http://{address}", timeout=60) as http,
    ):
        yield http


@pytest.fixture
def front(replica, tmp_path):
    with balancer(tmp_path, replica.address, replica.address) as http:
        yield http


def test_no_request_is_lost_while_a_replica_restarts(replica, start_replica, tmp_path):
    def ask(http):
        return generate(http, "One, two", max_tokens=32, ignore_eos=True)

    def keep_asking():
        while not done.wait(0.05):
            assert ask(http) == expected

    def wait_for(server, name, **labels):
        wait_until(lambda: metric(server.http, name, **labels) > 0 or any(client.done() for client in clients))

    expected = ask(replica.http)
    done = threading.Event()
    with (
        start_replica() as old,
        balancer(tmp_path, old.address, replica.address) as http,
        ThreadPoolExecutor(CLIENTS) as pool,
        contextlib.ExitStack() as stack,
    ):
        stack.callback(done.set)
        clients = [pool.submit(keep_asking) for _ in range(CLIENTS)]
        host, port = old.address.split(":")
        with socket.create_connection((host, port)) as unfinished:  # keeps it draining until nginx has met a 503
            unfinished.sendall(b"POST /generate HTTP/1.1\r\nContent-Length: 2\r\nExpect: 100-continue\r\n\r\n")
            assert unfinished.recv(1024).startswith(b"HTTP/1.1 100")
            wait_for(old, "vllm:generation_tokens_total")
            old.process.terminate()
            wait_for(old, "gpt2:requests_refused_total", reason="unavailable")
        assert old.process.wait() == 0
        with start_replica(f"--port={port}") as new:
            wait_for(new, "vllm:generation_tokens_total")
            done.set()
            for client in clients:
                client.result()


def test_no_event_of_a_stream_is_held_back(replica, front):
    """The engine is stopped in mid-stream. A proxy that buffered would keep the last events until it went on."""
    engine = min(psutil.Process(replica.process.pid).children(), key=lambda child: (child.create_time(), child.pid))
    before = metric(replica.http, "vllm:generation_tokens_total")
    body = {"prompt": "One", "max_tokens": 30_000, "sliding_window": True, "ignore_eos": True, "stream": True}
    with front.stream("POST", "/generate", json=body) as response:
        events = filter(None, response.iter_lines())
        received = 1
        next(events)
        engine.suspend()
        try:
            while behind := int(metric(replica.http, "vllm:generation_tokens_total") - before) - received:
                received += len([next(events) for _ in range(behind)])
            assert received < body["max_tokens"]
        finally:
            engine.resume()


def test_the_playgrounds_own_origin_is_let_in_and_no_other(front):
    for origin, status in {f"http://{front.base_url.netloc.decode()}": 200, "http://127.0.0.1:1": 403}.items():
        assert front.post("/tokenize", json={"prompt": "One"}, headers={"Origin": origin}).status_code == status


def test_a_page_that_points_its_own_name_at_the_proxy_is_refused(front):
    headers = {"Host": "other.example:8080", "Origin": "http://other.example:8080"}
    assert front.post("/tokenize", json={"prompt": "One"}, headers=headers).status_code == 403


def test_the_largest_body_that_the_server_takes_gets_through(front):
    assert front.post("/tokenize", content=b'{"prompt": "One"}'.ljust(limits.BODY_BYTES)).status_code == 200


def test_metrics_are_not_published(front):
    assert front.get("/metrics").status_code == 404
