"""Prefix reuse, what a stream feels of its neighbours, a scrape under load, and memory at rest."""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import httpx

from app.commands.load import WORKLOADS, Target, measure
from benchmarks.common import TEXT, Table, medians, post, random_ids, resident_megabytes, seconds, serving


def worst_gap(http: httpx.Client, disturbance: Callable[[], object]) -> float:
    """The longest wait between a stream's tokens while something else is served, in seconds."""
    body = {"prompt": "Hello", "max_tokens": 1000, "ignore_eos": True, "stream": True}
    with ThreadPoolExecutor(1) as pool, http.stream("POST", "/generate", json=body) as response:
        chunks = response.iter_raw()
        next(chunks)
        times = [time.perf_counter()]
        other = pool.submit(disturbance)
        for _ in chunks:
            times.append(time.perf_counter())
            if other.done():
                break
        other.result()
    return max(later - earlier for earlier, later in pairwise(times))


def run() -> Table:
    yield ["", "Measured"]
    with serving("gpt2") as (server, http):
        time.sleep(1.5)
        yield ["Memory at rest, all processes", f"{resident_megabytes(server):.0f} MB"]

        def first_token(prompt: list[int]) -> None:
            post(http, "/generate", prompt=prompt, max_tokens=1)

        first_token(shared := random_ids(900))
        cold, warm = medians(
            lambda: first_token(random_ids(920)), lambda: first_token(shared + random_ids(20)), rounds=5
        )
        yield ["First token of 920, cold", f"{1000 * cold:.0f} ms"]
        yield ["The same with 900 of them shared", f"{1000 * warm:.0f} ms, {cold / warm:.0f}x sooner"]

        huge = {"prompt": TEXT * 10, "truncate_prompt_tokens": 20, "max_tokens": 1}
        disturbances: dict[str, Callable[[], object]] = {
            "a 1,000-token prompt": lambda: first_token(random_ids(1000)),
            f"a {len(TEXT) * 10 / 1e6:.0f} MB prompt to truncate": lambda: post(http, "/generate", **huge),
        }
        for name, disturbance in disturbances.items():
            gap = statistics.median(worst_gap(http, disturbance) for _ in range(3))
            yield [f"A stream's worst gap while {name} arrives", f"{1000 * gap:.0f} ms"]

        with ThreadPoolExecutor(1) as pool:
            load = pool.submit(measure, Target(server.url, TEXT), WORKLOADS["flood"], 1)
            scrapes = []
            while not load.done():
                scrapes.append(1000 * seconds(lambda: http.get("/metrics")))
                time.sleep(0.05)
            load.result()
        yield ["A scrape under flood: median, worst", f"{statistics.median(scrapes):.0f} ms, {max(scrapes):.0f} ms"]
        time.sleep(2.5)
        yield ["Memory at rest after all this", f"{resident_megabytes(server):.0f} MB"]
