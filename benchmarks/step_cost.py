"""The host's time for one decoding step on the CUDA back end, with its graphs replaced by nothing.

What remains is the Python of the engine and the back end, and copies between the host's own buffers.
"""

import time
from unittest.mock import patch

from benchmarks.common import Table, random_ids
from model import SamplingParams
from model.backends.cuda.backend import CudaBackend
from model.backends.cuda.card import INTERPRETER
from model.backends.step import Capacity, pages_for
from model.engine.engine import Engine
from model.engine.model_info import ModelInfo
from model.engine.request import Prompt, Request
from model.engine.scheduler import Scheduler
from model.networks.config import Config
from model.networks.gpt2 import GPT

CONFIG = Config(width=16, layers=1, heads=1)
CAPACITY = Capacity(slots=256, rows=2048, picks=256, pages=256 * pages_for(1024), vocab_size=CONFIG.vocab_size)
STEPS = 100
ROUNDS = 7


def idle_engine() -> Engine:
    with (
        patch("model.backends.cuda.backend.identify_card", return_value=INTERPRETER),
        patch("model.backends.cuda.backend.record", return_value=lambda: None),
    ):
        backend = CudaBackend(GPT(CONFIG), CAPACITY, "cpu", table={})
    model = ModelInfo(
        name="idle",
        hub_id=None,
        context=CONFIG.context,
        vocab_size=CONFIG.vocab_size,
        vocabulary=None,
        end_ids=(CONFIG.vocab_size - 1,),
        sampling_defaults={},
        device="cuda",
        backend=backend.description,
        max_batch=CAPACITY.slots,
    )
    return Engine(model, backend, Scheduler(CAPACITY, CONFIG.context, CAPACITY.pages))


def decoding_engine(streams: int) -> Engine:
    """Its sequences have read their prompts, and have room for all the rounds."""
    engine = idle_engine()
    params = SamplingParams(max_tokens=900, temperature=0.8, top_p=0.95, seed=0)
    for id in range(streams):
        engine.submit(0, Request(id=id, prompts=[Prompt(random_ids(123))], params=params))
    for _ in range(STEPS):
        engine.step()
    return engine


def seconds_a_step(engine: Engine) -> float:
    start = time.perf_counter()
    for _ in range(STEPS):
        engine.step()
    return (time.perf_counter() - start) / STEPS


def run() -> Table:
    yield ["Streams", "Host time a step"]
    for streams in (1, 32, 256):
        engine = decoding_engine(streams)
        yield [str(streams), f"{1e6 * min(seconds_a_step(engine) for _ in range(ROUNDS)):.0f} µs"]
