"""Signals, and processes that die or hang."""

import itertools
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from app.commands.launch import COMMAND
from app.server import children
from tests.client import post, wait_until
from tests.faults.wire import ENDLESS, ask, load, rest_of, wait_until_idle

# The server, with a back end that fails on one token as a card would.
FAILING = """
import sys
from app import cli
from app.server import supervisor

def run_engine(self, run=supervisor.Supervisor.run_engine):
    from model.backends.cpu.backend import CpuBackend

    def forward(self, step, forward=CpuBackend.forward):
        if step.tokens.tolist()[-3:] == [6, 6, 6]:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return forward(self, step)

    CpuBackend.forward = forward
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
        stream, whole = ask(server, ENDLESS | {"stream": True}), ask(server, ENDLESS)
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
        pytest.param(
            ["--device=cuda"], "--device cpu", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="a card")
        ),
    ],
)
def test_a_failed_start_says_what_to_do_in_one_line(flags, advice, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)  # with it, --device=cuda needs no card
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [flag.replace("TAKEN", str(taken.getsockname()[1])) for flag in flags]
        run = subprocess.run([*COMMAND, "serve", "--port=0", *flags], capture_output=True, text=True, timeout=120)
    [line] = run.stderr.splitlines()
    assert advice in line
    assert run.returncode == 1
