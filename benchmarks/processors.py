"""The host's time a step for each option that edits the logits, with the option on all of 256 streams."""

import statistics
import time
from collections.abc import Callable
from itertools import count
from typing import Any

from benchmarks.common import Table, excerpt
from benchmarks.idle import IdleBackend
from model import SamplingParams
from model.backends.step import Capacity
from model.checkpoints import open_checkpoint
from model.engine.engine import Engine
from model.engine.loader import describe_model, set_own_torch_threads
from model.engine.prepare import prepare
from model.engine.scheduler import Scheduler

STREAMS = 256
NEW_TOKENS = 128
PROMPT_CHARACTERS = 460
STEPS = 128
ROUNDS = 3
OPTIONS: dict[str, dict[str, Any]] = {
    "none": {},
    "repetition_penalty": {"repetition_penalty": 1.2},
    "presence and frequency penalties": {"presence_penalty": 0.5, "frequency_penalty": 0.5},
    "no_repeat_ngram_size 3": {"no_repeat_ngram_size": 3},
    "logit_bias, 100 tokens": {"logit_bias": dict.fromkeys(range(1000, 11_000, 100), -1)},
    "min_tokens 128": {"min_tokens": NEW_TOKENS},
    "min_tokens 1": {"min_tokens": 1},
    "token_healing": {"token_healing": True},
}


def stepper(engine: Engine) -> Callable[[dict[str, Any], int], float]:
    """Gives a function that runs steps with these options on every stream, and returns their mean seconds."""
    ids = count()

    def run_steps(options: dict[str, Any], steps: int) -> float:
        params = SamplingParams(max_tokens=NEW_TOKENS, ignore_eos=True, **options)
        seconds = 0.0
        for _ in range(steps):
            requests = [
                prepare([excerpt(PROMPT_CHARACTERS)], params, engine.model) for _ in range(STREAMS // NEW_TOKENS)
            ]
            start = time.perf_counter()
            for request in requests:  # as many arrive as end
                request.id = next(ids)
                engine.submit(0, request)
            engine.step()
            seconds += time.perf_counter() - start
        return seconds / steps

    return run_steps


def run() -> Table:
    yield ["Option on all 256 streams", "The engine's time a step", "Of which the option"]
    checkpoint = open_checkpoint("distilgpt2")
    capacity = Capacity(STREAMS, rows=2048, picks=STREAMS, pages=8192, vocab_size=checkpoint.vocab_size)
    backend = IdleBackend(capacity)
    model = describe_model(checkpoint, "cpu", backend, capacity)
    set_own_torch_threads(1)
    run_steps = stepper(Engine(model, backend, Scheduler(capacity, model.context, idle_pages=capacity.pages)))
    times: dict[str, list[float]] = {name: [] for name in OPTIONS}
    for _ in range(ROUNDS):
        for name, options in OPTIONS.items():
            run_steps(options, NEW_TOKENS)  # until every stream has them
            times[name].append(run_steps(options, STEPS))
    plain = statistics.median(times["none"])
    for name, seconds in times.items():
        whole = statistics.median(seconds)
        yield [name, f"{1000 * whole:.2f} ms", f"{1000 * (whole - plain):.2f} ms" if OPTIONS[name] else ""]
