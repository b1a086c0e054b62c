"""What further models cost: time to start, memory, and the speed of the one that works."""

import contextlib
import statistics
import tempfile
import time

import model
from app.commands.load import WORKLOADS, Target, measure
from benchmarks.common import TEXT, Table, resident_megabytes, serving

FURTHER = 20
ROUNDS = 5


def run() -> Table:
    yield ["gpt2 and", "Ready in", "Memory at rest", "gpt2's tokens/s, solo"]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        model.save(model.build(width=32, layers=2, heads=2), folder, tokenizer="gpt2")
        rows = []
        targets = []
        for count in (0, FURTHER):
            start = time.perf_counter()
            server, _ = stack.enter_context(serving("gpt2", *(f"tiny{number}={folder}" for number in range(count))))
            ready = time.perf_counter() - start
            time.sleep(2.5)
            rows.append([f"{count} tiny models", f"{ready:.1f} s", f"{resident_megabytes(server):.0f} MB"])
            targets.append(Target(server.url, TEXT))
        rounds = [
            [measure(target, WORKLOADS["solo"], 0.1)["tokens_per_s"] for target in targets] for _ in range(ROUNDS)
        ]
    for row, rates in zip(rows, zip(*rounds, strict=True), strict=True):
        yield [*row, f"{statistics.median(rates):.0f}"]
