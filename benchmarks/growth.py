"""Whether a request's time and memory grow in proportion to its size, up to each stated limit."""

import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from app.limits import BODY_BYTES
from benchmarks.common import TEXT, Table, post, random_ids, resident_megabytes, seconds, serving
from model import limits
from model.checkpoints import save_folder
from model.networks.config import Config
from model.networks.gpt2 import GPT
from model.tokenizers.tokenizer import read_vocabulary

PART = 4  # each case runs at its limit, and at this many times less
Body = Callable[[int], dict[str, Any]]


def prompts(count: int, length: int, **options: Any) -> dict[str, Any]:
    return {"prompt": [random_ids(length) for _ in range(count)], "ignore_eos": True, **options}


def truncated(text: str) -> dict[str, Any]:
    return {"prompt": text, "max_tokens": 1, "truncate_prompt_tokens": 8}


CASES: dict[str, tuple[int, Body]] = {
    "Characters of English": (BODY_BYTES * 9 // 10, lambda size: truncated((TEXT * 64)[:size])),
    "Characters of one word": (BODY_BYTES * 9 // 10, lambda size: truncated("a" * size)),
    "Prompts of 1,000 tokens": (limits.PROMPTS, lambda size: prompts(size, 1000, max_tokens=1)),
    "Sequences, streamed": (limits.SEQUENCES, lambda size: prompts(size // 128, 8, n=128, max_tokens=16, stream=True)),
    "Tokens in a sliding window": (
        limits.SLIDING_TOKENS,
        lambda size: prompts(1, 8, max_tokens=size, sliding_window=True),
    ),
    "Prompts scored with 20 alternatives": (48, lambda size: prompts(size, 1024, max_tokens=0, echo=True, logprobs=20)),
    "Stops of 512 characters": (
        limits.STOPS,
        lambda size: prompts(8, 8, max_tokens=256, stop=[f"{i}".rjust(limits.STOP_LENGTH) for i in range(size)]),
    ),
    "Biases": (
        limits.BIASES,
        lambda size: prompts(8, 8, max_tokens=256, logit_bias=dict.fromkeys(map(str, range(size)), -1)),
    ),
}


def cost(folder: Path, body: dict[str, Any]) -> tuple[float, float]:
    """Seconds, and the most megabytes gained, on a server that has done nothing else."""
    with serving(str(folder)) as (server, http):
        post(http, "/v1/completions", **prompts(64, 8, max_tokens=2))
        sizes = [resident_megabytes(server)]
        done = threading.Event()

        def watch() -> None:
            while not done.wait(0.05):
                sizes.append(resident_megabytes(server))

        (watcher := threading.Thread(target=watch, daemon=True)).start()
        time = seconds(lambda: post(http, "/v1/completions", **body))
        done.set()
        watcher.join()
    return time, max(sizes) - sizes[0]


def run() -> Table:
    yield ["Request", "Sizes", "Seconds", "MB gained"]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "model")  # so small that the network's own work hides nothing
        save_folder(GPT(Config(width=32, layers=2, heads=2)), read_vocabulary("gpt2"), folder)
        for name, (limit, body) in CASES.items():
            sizes = limit // PART, limit
            times, gains = zip(*(cost(folder, body(size)) for size in sizes), strict=True)
            yield [
                name,
                "{:,} and {:,}".format(*sizes),
                "{:.2f} and {:.2f}".format(*times),
                "{:.0f} and {:.0f}".format(*gains),
            ]
