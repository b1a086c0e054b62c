"""The host's CPU time a token on flood, with a GPU's settings and a back end that computes nothing.

Run as a program, this is the server with that back end.
"""

import os
import sys
from typing import Any

import psutil

from app import cli
from app.commands.load import WORKLOADS, Target, measure
from benchmarks.common import TEXT, Table, processes, serving
from benchmarks.idle import IdleBackend
from model.backends import choose
from model.backends.step import Capacity

FLAGS = "--device=cpu", "--max-batch=256", "--step-tokens=2048", "--cache-tokens=131072", "--prefix-tokens=131072"


def open_idle_backend(network: object, capacity: Capacity, *_: Any) -> IdleBackend:
    return IdleBackend(capacity, float(os.environ["STEP_SECONDS"]))


def cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def run() -> Table:
    yield ["A step lasts", "HTTP workers", "Tokens/s", "CPU a token, in all", "In the engine"]
    load = WORKLOADS["flood"]
    command = (sys.executable, "-m", __name__)
    for step_seconds, workers in ((0, 1), (0.00125, 1), (0.00125, 4), (0.004, 1), (0.004, 4)):
        env = os.environ | {"STEP_SECONDS": str(step_seconds)}
        with serving(*FLAGS, f"--workers={workers}", env=env, command=command) as (server, _):
            target = Target(server.url, TEXT)
            measure(target, load, 2)
            before = [cpu_seconds(process) for process in processes(server)]
            result = measure(target, load, 5)
            used = [cpu_seconds(process) - start for process, start in zip(processes(server), before, strict=True)]
        each = [f"{1e6 * seconds / (result['requests'] * load.new_tokens):.1f} µs" for seconds in (sum(used), used[1])]
        yield [f"{1000 * step_seconds:g} ms", str(workers), f"{result['tokens_per_s']:,.0f}", *each]


if __name__ == "__main__":
    choose.open_kernels = open_idle_backend  # type: ignore[assignment]
    cli.main()
