"""Counters, gauges and histograms in memory that other processes can read, and those that the engine keeps.

One process writes to each `Stats`, with no locks. The metrics' names are vLLM's where the meaning is the same.
"""

import mmap
from bisect import bisect_left
from dataclasses import dataclass
from typing import Literal

SECONDS = tuple(float(f"{digit}e{power}") for power in range(-4, 2) for digit in (1, 2, 4, 7))
SIZES = tuple(float(2**power) for power in range(13))


@dataclass(frozen=True, eq=False)
class Metric:
    kind: Literal["gauge", "counter", "histogram"]
    name: str
    help: str
    buckets: tuple[float, ...] = ()  # a histogram has a cell for each, then one for the rest, then one for the sum
    label: str = ""
    values: tuple[str, ...] = ()  # the label's only values, each with a cell

    @property
    def size(self) -> int:
        return len(self.buckets) + 2 if self.buckets else len(self.values) or 1


class Stats:
    """Make it before forking the process that will write to it."""

    def __init__(self, metrics: list[Metric]) -> None:
        memory = memoryview(mmap.mmap(-1, 8 * sum(metric.size for metric in metrics))).cast("d")
        self.cells = {}
        for metric in metrics:
            self.cells[metric] = memory[: metric.size]
            memory = memory[metric.size :]

    def set(self, metric: Metric, value: float) -> None:
        self.cells[metric][0] = value

    def add(self, metric: Metric, amount: float = 1, label: str | None = None) -> None:
        self.cells[metric][metric.values.index(label) if label else 0] += amount

    def observe(self, metric: Metric, value: float, times: int = 1) -> None:
        cells = self.cells[metric]
        cells[bisect_left(metric.buckets, value)] += times
        cells[-1] += times * value

    def value(self, metric: Metric) -> float:
        """Of a gauge or a counter with no label."""
        return self.cells[metric][0]


WAITING = Metric("gauge", "vllm:num_requests_waiting", "Requests in the queue.")
RUNNING = Metric("gauge", "vllm:num_requests_running", "Sequences in the batch.")
CACHE_USE = Metric("gauge", "vllm:kv_cache_usage_perc", "The share of the cache that running sequences hold, 0 to 1.")
CACHE_TOKENS = Metric("gauge", "gpt2:kv_cache_capacity_tokens", "Tokens that the cache has room for.")
CURRENT_STEP = Metric("gauge", "gpt2:current_step_tokens", "Tokens in the step that is being computed.")
PREFIX_QUERIES = Metric("counter", "vllm:prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
PREFIX_HITS = Metric("counter", "vllm:prefix_cache_hits", "Prompt tokens found in the prefix cache.")
PREEMPTIONS = Metric("counter", "vllm:num_preemptions", "Sequences that were paused to let a small request run.")
HEARTBEAT = Metric("counter", "gpt2:engine_heartbeats", "Turns of the engine's loop: at least one a second.")
QUEUE_TIME = Metric("histogram", "vllm:request_queue_time_seconds", "A sequence's wait for the batch.", SECONDS)
PREFILL_TIME = Metric("histogram", "vllm:request_prefill_time_seconds", "The time to read a prompt.", SECONDS)
TOKEN_GAP = Metric("histogram", "vllm:inter_token_latency_seconds", "The time between a sequence's tokens.", SECONDS)
STEP_TOKENS = Metric("histogram", "vllm:iteration_tokens_total", "Batch size: the tokens in a step.", SIZES)
STEP_TIME = Metric("histogram", "gpt2:step_seconds", "A step's duration.", SECONDS)

ENGINE_METRICS = [value for value in list(globals().values()) if isinstance(value, Metric)]
