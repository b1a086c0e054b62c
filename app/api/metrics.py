"""What the HTTP workers and the supervisor measure, and the whole server's measurements in one place.

Each process writes to `Stats` of its own, and a scrape adds them up. So any worker answers for the whole server, and an
engine that is busy or stuck cannot delay it.
"""

import time

from model.engine.stats import ENGINE_METRICS, SECONDS, SIZES, Metric, Stats

PROMPT_TOKENS = Metric("counter", "vllm:prompt_tokens", "Tokens in the prompts of requests that were started.")
GENERATED_TOKENS = Metric("counter", "vllm:generation_tokens", "Tokens generated.")
FINISHED = Metric(
    "counter",
    "vllm:request_success",
    "Sequences that ended, by reason. Abort means that the client left.",
    label="finished_reason",
    values=("stop", "length", "abort", "error"),
)
REFUSED = Metric(
    "counter",
    "gpt2:requests_refused",
    "Requests that got an error status, by cause.",
    label="reason",
    values=("invalid", "unauthorized", "overloaded", "unavailable"),
)
FIRST_TOKEN = Metric("histogram", "vllm:time_to_first_token_seconds", "From arrival to the first token.", SECONDS)
TOKEN_TIME = Metric(
    "histogram",
    "vllm:request_time_per_output_token_seconds",
    "A sequence's mean time a token after the first.",
    SECONDS,
)
DECODE_TIME = Metric("histogram", "vllm:request_decode_time_seconds", "From the first token to the last.", SECONDS)
REQUEST_TIME = Metric("histogram", "vllm:e2e_request_latency_seconds", "From arrival to the last token.", SECONDS)
PROMPT_LENGTH = Metric("histogram", "vllm:request_prompt_tokens", "Tokens in a finished sequence's prompt.", SIZES)
OUTPUT_LENGTH = Metric("histogram", "vllm:request_generation_tokens", "Tokens that a sequence generated.", SIZES)
LONGEST_OUTPUT = Metric(
    "histogram", "vllm:request_max_num_generation_tokens", "Tokens in a request's longest sequence.", SIZES
)
MODEL_METRICS = [value for value in list(globals().values()) if isinstance(value, Metric)]

RESERVED_BYTES = Metric("gauge", "gpt2:request_memory_bytes", "Memory set aside for the open requests.")
WORKER_HEARTBEAT = Metric("counter", "gpt2:worker_heartbeats", "Turns of the HTTP workers' loops: ten a second each.")
WORKER_METRICS = [RESERVED_BYTES, WORKER_HEARTBEAT]

START_TIME = Metric("gauge", "gpt2:start_time_seconds", "When the server started, in seconds since 1970.")
WORKERS = Metric("gauge", "gpt2:workers", "HTTP worker processes.")
WORKER_RESTARTS = Metric("counter", "gpt2:worker_restarts", "HTTP workers that died or hung, and were replaced.")
SUPERVISOR_METRICS = [START_TIME, WORKERS, WORKER_RESTARTS]


class ServerStats:
    """Make it before forking."""

    def __init__(self, most_workers: int, models: int) -> None:
        self.supervisor = Stats(SUPERVISOR_METRICS)
        self.workers = [Stats(WORKER_METRICS) for _ in range(most_workers)]
        self.engines = [Stats(ENGINE_METRICS) for _ in range(models)]
        self.requests = [[Stats(MODEL_METRICS) for _ in range(most_workers)] for _ in range(models)]  # [model][worker]
        self.supervisor.set(START_TIME, time.time())

    def totals(self, model: int) -> dict[Metric, list[float]]:
        """Each metric's cells. Those of the server as a whole go with the first model."""
        groups = [[self.engines[model]], self.requests[model]]
        if model == 0:
            groups += [[self.supervisor], self.workers]
        totals = {}
        for group in groups:
            for metric in group[0].cells:
                columns = zip(*(stats.cells[metric] for stats in group), strict=True)
                totals[metric] = [sum(column) for column in columns]
        return totals
