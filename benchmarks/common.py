"""What the sections share. Each section has a `run` that yields a table's heading, then its rows."""

import contextlib
import random
import re
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import httpx
import psutil

from app.commands.bench import prompt_text
from app.commands.launch import Launched, launch

Table = Iterator[list[str]]
TEXT = prompt_text(None)
PROSE = " ".join(TEXT.split())
SENTENCES = list(dict.fromkeys(re.findall(r"(?<=\. )[A-Z][a-z ,]{25,130}\.", PROSE)))
MODELS = ["distilgpt2", "gpt2", "gpt2-medium"]


def excerpt(characters: int) -> str:
    """From a new place each time, so that nothing comes from the prefix cache."""
    start = random.randrange(len(TEXT) - characters)
    return TEXT[start : start + characters]


def random_ids(count: int) -> list[int]:
    return random.choices(range(256, 20_000), k=count)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def medians(*works: Callable[[], object], rounds: int = 3) -> list[float]:
    """Seconds for each. They take turns, because a machine's speed drifts."""
    times = [[seconds(work) for work in works] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def comparison(name: str, ours: float, theirs: float) -> list[str]:
    return [name, f"{ours:.3g} s", f"{theirs:.3g} s", f"{theirs / ours:.2f}x"]


@contextlib.contextmanager
def serving(*arguments: str, **how: Any) -> Iterator[tuple[Launched, httpx.Client]]:
    with launch(*arguments, **how) as server, httpx.Client(base_url=server.url, timeout=600) as http:
        yield server, http


def post(http: httpx.Client, path: str, **body: Any) -> httpx.Response:
    return http.post(path, json=body).raise_for_status()


def processes(server: Launched) -> list[psutil.Process]:
    """The supervisor, the engine, then the workers."""
    parent = psutil.Process(server.process.pid)
    return [parent, *sorted(parent.children(), key=lambda child: (child.create_time(), child.pid))]


def resident_megabytes(server: Launched) -> float:
    """Memory that processes share is counted for each."""
    return sum(process.memory_info().rss for process in processes(server)) / 1e6
