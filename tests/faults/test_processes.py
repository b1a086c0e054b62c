"""Signals, and processes that die or hang."""

import itertools
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import httpx
import psutil
import pytest
import torch

from app.commands.launch import COMMAND
from app.server import children
from tests.client import metric, post, wait_until
from tests.faults.wire import ENDLESS, ask, load, rest_of, wait_until_idle

# The server, with a back end that fails on one token as a card would, and is slow over a large step.
FAILING = """
import sys
import time
from app import cli
from app.server import supervisor

def run_engine(self, run=supervisor.Supervisor.run_engine):
    from model.backends.cpu.backend import CpuBackend

    def begin(self, step, begin=CpuBackend._begin):
        if step.tokens.tolist().count(6) >= 3:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        if len(step.tokens) > 900:
            time.sleep(3)
        begin(self, step)

    CpuBackend._begin = begin
    run(self)

supervisor.Supervisor.run_engine = run_engine
cli.main()
"""


def family(server):
    """The engine, then the workers."""
    processes = psutil.Process(server.process.pid).children()
    return sorted(processes, key=lambda child: not any("libtorch" in part.path for part in child.memory_maps()))


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(("fault", "logged"), [("killed", "died"), ("hung", "has hung"), ("raises", "CUDA error")])
def test_an_engine_fault_fails_open_requests_and_the_server_exits(serving, fault, logged):
    with serving("--engine-timeout=2", command=(sys.executable, "-P", "-c", FAILING)) as (server, http):
        processes = family(server)
        stream = ask(server, ENDLESS | {"stream": True})
        whole = ask(server, ENDLESS)
        wait_until(lambda: load(http)[0] == 16)
        stream.recv(1)
        if fault == "raises":
            assert http.post("/generate", json={"prompt": [6, 6, 6], "max_tokens": 1}).status_code == 503
        else:
            processes[0].send_signal(signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
        last_event = rest_of(stream).rpartition(b"data: ")[2]
        assert last_event.startswith(b'{"error": {"message": "The engine has stopped')
        assert rest_of(whole).startswith(b"HTTP/1.1 503")
        assert server.process.wait(60) == 1
        assert logged in server.log.read_text()
        assert server.log.read_text().count("ERROR The engine") == 1
        assert all(map(gone, processes))


@pytest.mark.parametrize(
    ("polls", "seconds_apart", "hung"),
    [(10_000, 0.0001, False), (3, 3600, False), (19, 0.1, False), (23, 0.1, True)],
    ids=["polls cut short by a dying child", "the server suspended", "a slow step", "a hang"],
)
def test_only_time_spent_watching_counts_as_the_engines_silence(polls, seconds_apart, hung, monkeypatch):
    clock = itertools.count(step=seconds_apart)
    monkeypatch.setattr(children, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    beats = itertools.chain([0], itertools.repeat(1))
    heartbeat = children.Heartbeat(beats.__next__)
    assert any(heartbeat.silence() > 2 for _ in range(polls)) == hung


def test_a_dead_workers_requests_are_freed_and_a_dead_parent_leaves_no_orphan(serving):
    with serving() as (server, http):
        _, worker = family(server)
        assert not any("libtorch" in part.path for part in worker.memory_maps())
        with ask(server, ENDLESS):
            wait_until(lambda: load(http)[0] == 8)
            worker.kill()
            wait_until(lambda: server.log.read_text().count("Serving on") == 2)
            wait_until_idle(http)
        assert post(http, "/generate", prompt="Hello", max_tokens=2)["token_ids"]

        processes = family(server)
        server.process.kill()
        wait_until(lambda: all(map(gone, processes)))


def test_a_large_step_gets_time_in_proportion(serving):
    flags = ["--engine-timeout=2", "--step-tokens=8192"]
    with serving(*flags, command=(sys.executable, "-P", "-c", FAILING)) as (_, http):
        assert post(http, "/generate", prompt=[1] * 1000, max_tokens=1)["token_ids"]


def test_a_paused_worker_is_the_only_one_lost(serving):
    with serving("--workers=2", "--engine-timeout=2", "--client-timeout=2") as (server, http):
        engine, paused, other = family(server)
        wait_until(lambda: all(worker.net_connections() and worker.num_fds() > 9 for worker in (paused, other)))
        other.suspend()  # so that the first one takes the request
        with ask(server, ENDLESS | {"stream": True, "logprobs": 3}) as stream:
            stream.recv(1)
            other.resume()
            paused.suspend()
            assert http.get("/info").json()["validation_workers"] == 2
            wait_until(lambda: metric(http, "gpt2:worker_restarts_total") >= 1)
            wait_until_idle(http)
        assert (gone(paused), gone(engine)) == (True, False)
        assert post(http, "/generate", prompt="Hello", max_tokens=2)["token_ids"]
        assert "An HTTP worker has hung" in server.log.read_text()


def test_a_worker_that_keeps_crashing_ends_the_server(tiny_folder):
    script = "import os; from app import cli; from app.server import worker; worker.run_worker = lambda *_: os._exit(9)"
    command = [sys.executable, "-P", "-c", f"{script}; cli.main()", "serve", tiny_folder, "--port=0"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (run.returncode, run.stderr.count("starting another")) == (1, 4)
    assert "keeps dying" in run.stderr


def test_a_log_that_nobody_reads_stops_nothing(tiny_folder):
    script = "from app import cli, logs; logs.MOST_WAITING_LINES = 20; cli.main()"
    command = [sys.executable, "-P", "-c", script, "serve", tiny_folder, "--port=0", "--threads=1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, pipesize=4096, text=True) as process:
        try:
            url = next(match[1] for line in process.stderr if (match := re.search(r"Serving on (\S+)", line)))
            with httpx.Client(base_url=url, timeout=60) as http, ThreadPoolExecutor(1) as pool:
                for _ in range(150):
                    post(http, "/generate", prompt="a", max_tokens=1)
                notice = pool.submit(next, (line for line in process.stderr if "were dropped" in line))
                wait_until(lambda: post(http, "/generate", prompt="a", max_tokens=1) and notice.done())
                assert "nobody was reading" in notice.result()
                for _ in range(150):  # and it can exit with the pipe full
                    post(http, "/generate", prompt="a", max_tokens=1)
            process.terminate()
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_sigterm_refuses_new_work_and_lets_open_streams_finish(serving):
    with serving("--grace-seconds=600") as (server, http):
        engine, _ = family(server)
        stream = ask(server, {"prompt": [1], "max_tokens": 1000, "ignore_eos": True, "stream": True, "n": 4})
        stream.recv(1)
        engine.suspend()  # so that the stream is sure to be open still
        server.process.terminate()
        wait_until(lambda: http.get("/health").status_code == 503)
        assert http.post("/generate", json={"prompt": "Hello"}).status_code == 503
        engine.resume()
        reply = rest_of(stream)
        assert (reply.count(b'"token_id"'), reply.count(b"[DONE]")) == (4000, 1)
        assert server.process.wait(60) == 0


def test_sigterm_lets_a_slow_reader_have_all_of_a_finished_reply(serving):
    with serving("--grace-seconds=600") as (server, _):
        reader = ask(server, {"inputs": "a1" * 150_000}, "/tokenize", receive_buffer=65536)
        reader.recv(1)
        server.process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(2)
        assert rest_of(reader).endswith(b'"stop": 300000}]')
        assert server.process.wait(60) == 0


def test_streams_that_outlast_the_grace_period_end_with_an_error(serving):
    with serving("--grace-seconds=0.2") as (server, _):
        stream = ask(server, ENDLESS | {"stream": True})
        stream.recv(1)
        server.process.send_signal(signal.SIGINT)
        assert b"shut down before" in rest_of(stream).rpartition(b"data: ")[2]
        assert server.process.wait(60) == 0


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--port=TAKEN"], "choose another --port"),
        (["gpt3"], "gpt2-medium"),
        (["someone/not-cached"], "could not be downloaded"),
        (["--cache-tokens=1000000000"], "lower --cache-tokens"),
        (["--api-key", ""], "is empty"),
        (["GPT2_API_KEY="], "GPT2_API_KEY is empty"),
        (["GPT2_API_KEY= "], "GPT2_API_KEY is empty"),
        (["GPT2_APIKEY=secret"], "call it GPT2_API_KEY"),
        (["--cors-origin=localhost:3000"], "is not an origin"),
        pytest.param(
            ["--device=cuda"], "--device cpu", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="a card")
        ),
    ],
)
def test_a_failed_start_says_what_to_do_in_one_line(flags, advice, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    if flags[0].startswith("GPT2_"):
        monkeypatch.setenv(*flags.pop().split("="))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # with it, --device=cuda needs no card
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [flag.replace("TAKEN", str(taken.getsockname()[1])) for flag in flags]
        run = subprocess.run([*COMMAND, "serve", "--port=0", *flags], capture_output=True, text=True, timeout=120)
    [line] = run.stderr.splitlines()
    assert advice in line
    assert run.returncode == 1
