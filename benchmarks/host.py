"""The host's CPU time a token on flood, with a GPU's settings and a back end that computes nothing.

Run as a program, this is the server with that back end.
"""

import os
import sys
import time
from typing import Any

import psutil
import torch

from app import cli
from app.commands.load import WORKLOADS, Target, measure
from benchmarks.common import TEXT, Table, processes, serving
from model.backends import choose
from model.backends.base import Backend
from model.backends.step import Capacity, Ints, Step

FLAGS = "--device=cpu", "--max-batch=256", "--step-tokens=2048", "--cache-tokens=131072", "--prefix-tokens=131072"


class IdleBackend(Backend):
    """A step takes no CPU. It may take time, as it does while the host waits for a card."""

    description = "none"
    device = torch.device("cpu")
    overlapped = True

    def __init__(self, network: object, capacity: Capacity, *_: Any) -> None:
        self.step_seconds = float(os.environ["STEP_SECONDS"])
        self.done_at = 0.0
        self.logits = torch.empty(capacity.picks, 1)
        self.tokens = torch.randint(256, 20_000, (capacity.picks,), dtype=torch.int32)

    def forward(self, step: Step) -> torch.Tensor:
        if (wait := self.done_at - time.perf_counter()) > 0:
            time.sleep(wait)
        self.done_at = time.perf_counter() + self.step_seconds
        return self.logits[: len(step.picks)]

    def logprobs(self, picks: Ints) -> torch.Tensor:
        return self.logits[: len(picks)]

    def draw(self, step: Step) -> torch.Tensor:
        return self.tokens[: len(step.draws)]

    def copy_page(self, source: int, target: int) -> None:
        """There is no cache."""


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
    choose.open_kernels = IdleBackend  # type: ignore[assignment]
    cli.main()
