"""Bursts of legal requests: the memory that they take, and what other clients notice meanwhile."""

import asyncio
import contextlib
import json
import re
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from app.commands.launch import Launched
from app.limits import BODY_BYTES
from benchmarks.common import TEXT, Table, post, processes, random_ids, seconds, serving

SECONDS = 6  # for which the burst's clients stay
PIECE = 1 << 18
SLIDING = {"prompt": "One", "max_tokens": 4000, "sliding_window": True, "ignore_eos": True}
CUT = {"max_tokens": 1, "truncate_prompt_tokens": 100}


class Burst(NamedTuple):
    clients: int
    body: dict[str, Any]
    path: str = "/v1/completions"

    def request(self) -> bytes:
        payload = json.dumps(self.body, separators=(",", ":")).encode()
        return b"POST %b HTTP/1.1\r\nContent-Length: %d\r\n\r\n%b" % (self.path.encode(), len(payload), payload)


def bursts() -> dict[str, Burst]:
    room = BODY_BYTES - 100
    long_prompts = [random_ids(1000) for _ in range(256)]
    return {
        "150 bodies of 8 MB, ids": Burst(150, CUT | {"prompt": [11] * (room // 3)}),
        "150 bodies of 8 MB, one word": Burst(150, CUT | {"prompt": "a" * room}),
        "150 bodies of 8 MB, empty lists": Burst(150, {"unknown": [[]] * (room // 3)}),
        "150 bodies of 7 MB to /tokenize": Burst(150, {"prompt": (TEXT * 20)[:7_000_000]}, "/tokenize"),
        "388 requests of 2,048 sequences": Burst(388, {"prompt": ["a"] * 16, "n": 128, "max_tokens": 100}),
        "50 requests of a million scores": Burst(
            50, {"prompt": [long_prompts[0]], "n": 48, "max_tokens": 0, "echo": True, "logprobs": 20}
        ),
        "One request of 256 long prompts": Burst(1, {"prompt": long_prompts, "max_tokens": 20}),
        "One request, `n` 128, to the context's edge": Burst(
            1, SLIDING | {"n": 128, "max_tokens": 1000, "sliding_window": False}
        ),
        "One request, `n` 64, sliding": Burst(1, SLIDING | {"n": 64}),
        "100 sliding requests after 900 tokens": Burst(100, SLIDING | {"prompt": long_prompts[0][:900]}),
    }


async def send_burst(url: str, burst: Burst, duration: float) -> Counter[str]:
    """Each client reads only its status, and leaves when the time is up. Returns the statuses."""
    address = urlsplit(url)
    data = burst.request()
    statuses: Counter[str] = Counter()

    async def client() -> None:
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        try:
            for start in range(0, len(data), PIECE):  # or each client would keep a copy of its own
                writer.write(data[start : start + PIECE])
                await writer.drain()
            statuses[(await reader.readline())[9:12].decode()] += 1
            await asyncio.sleep(duration)
        finally:
            writer.transport.abort()

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(duration):
            await asyncio.gather(*(client() for _ in range(burst.clients)), return_exceptions=True)
    return statuses


def _send_burst_from_here(url: str, burst: Burst) -> Counter[str]:
    return asyncio.run(send_burst(url, burst, SECONDS))


def megabytes(server: Launched, field: str) -> float:
    """The sum of a field of /proc/PID/status over the server's processes."""
    statuses = (Path(f"/proc/{process.pid}/status").read_text() for process in processes(server))
    return sum(int(re.findall(rf"{field}:\s+(\d+)", status)[0]) for status in statuses) / 1000


def worst_wait(work: Callable[[], object], pause: float, until: Future[Any]) -> float:
    waits = [0.0]
    while not until.done():
        waits.append(seconds(work))
        time.sleep(pause)
    return max(waits)


def measure(burst: Burst) -> list[str]:
    stream_body = SLIDING | {"stream": True}
    with (
        serving("gpt2") as (server, http),
        ProcessPoolExecutor(1) as sender,
        ThreadPoolExecutor(3) as bystanders,
    ):
        sender.submit(time.sleep, 0).result()  # forked before there are other threads
        with http.stream("POST", "/generate", json=stream_body) as stream:
            chunks = stream.iter_raw()
            next(chunks)
            for process in processes(server):
                Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # resets the peak
            before = megabytes(server, "VmRSS")
            sent = sender.submit(_send_burst_from_here, server.url, burst)
            health = bystanders.submit(worst_wait, lambda: http.get("/health").raise_for_status(), 0.05, sent)
            small = bystanders.submit(worst_wait, lambda: post(http, "/generate", prompt="Hi", max_tokens=1), 0.3, sent)
            gap = bystanders.submit(worst_wait, lambda: next(chunks), 0, sent)
            waits = [health.result(), small.result(), gap.result()]
        gained = megabytes(server, "VmHWM") - before
    return [str(sent.result()["429"]), f"{gained:.0f} MB", *(f"{wait:.2f} s" for wait in waits)]


def run() -> Table:
    yield [
        "Burst",
        "Got 429",
        "Peak memory gained",
        "Slowest /health",
        "Slowest one-token request",
        "A stream's worst gap",
    ]
    for name, burst in bursts().items():
        yield [name, *measure(burst)]
