"""Closed-loop streaming load on an OpenAI-style /v1/completions: each stream asks again as soon as it is answered.

It speaks HTTP over bare sockets, because a client library would cost more CPU a token than the server does.
"""

import asyncio
import json
import math
import random
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from model.errors import UserError


class Workload(NamedTuple):
    streams: int
    prompt_chars: int
    new_tokens: int


WORKLOADS = {
    "solo": Workload(1, 460, 128),
    "team": Workload(16, 460, 128),
    "crowd": Workload(32, 460, 128),
    "flood": Workload(256, 460, 128),
    "long": Workload(32, 2700, 64),
}
SAMPLED = {"temperature": 0.8, "top_p": 0.95}
GREEDY = {"temperature": 0}
COMPLETION_TOKENS = re.compile(rb'"completion_tokens": ?(\d+)')
PATIENCE_SECONDS = 600


class Timing(NamedTuple):
    start: float
    first: float
    end: float


@dataclass(frozen=True)
class Target:
    url: str
    text: str  # every prompt starts at its own place in this, so a prefix cache gains nothing
    options: dict[str, Any] = field(default_factory=SAMPLED.copy)
    api_key: str | None = None

    async def connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        url = urlsplit(self.url)
        secure = url.scheme == "https"
        return await asyncio.open_connection(url.hostname, url.port or (443 if secure else 80), ssl=secure)

    def request(self, load: Workload) -> bytes:
        at = random.randrange(len(self.text) - load.prompt_chars)
        url = urlsplit(self.url)
        body = {"prompt": self.text[at : at + load.prompt_chars], "max_tokens": load.new_tokens, "ignore_eos": True}
        payload = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}} | self.options)
        base = url.path.rstrip("/").removesuffix("/completions").removesuffix("/v1")
        head = [f"POST {base}/v1/completions HTTP/1.1", f"Host: {url.netloc}", "Content-Type: application/json"]
        head += [f"Content-Length: {len(payload)}"] + [f"Authorization: Bearer {self.api_key}"] * bool(self.api_key)
        return "\r\n".join([*head, "", payload]).encode()


async def stream(target: Target, load: Workload, until: float) -> list[Timing]:
    timings: list[Timing] = []
    reader, writer = await target.connect()
    while (start := time.monotonic()) < until or not timings:
        request = target.request(load)
        try:
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
        except (ConnectionError, asyncio.IncompleteReadError):  # llama-server closes after every stream, unannounced
            writer.close()
            reader, writer = await target.connect()
            writer.write(request)
            head = await reader.readuntil(b"\r\n\r\n")
        if b" 200" not in head[:16]:
            raise UserError(f"{target.url} answered {head.splitlines()[0]!r}: {await reader.read(300)!r}")
        reply = bytearray()
        first = 0.0
        while not reply.endswith(b"0\r\n\r\n"):
            if not (piece := await reader.read(1 << 16)):
                raise UserError(f"{target.url} closed a stream early.")
            reply += piece
            if not first and b'"text"' in reply:
                first = time.monotonic()
        timings.append(Timing(start, first, time.monotonic()))
        if COMPLETION_TOKENS.findall(reply)[-1:] != [b"%d" % load.new_tokens]:
            raise UserError(f"{target.url} did not report {load.new_tokens} tokens: {bytes(reply[-300:])!r}")
    writer.close()
    return timings


def client(target: Target, load: Workload, streams: int, until: float) -> list[Timing]:
    async def run() -> list[Timing]:
        async with asyncio.timeout(until - time.monotonic() + PATIENCE_SECONDS):
            done = await asyncio.gather(*(stream(target, load, until) for _ in range(streams)))
        return [timing for timings in done for timing in timings]

    try:
        return asyncio.run(run())
    except (OSError, asyncio.IncompleteReadError) as error:
        raise UserError(f"{target.url} does not answer: {error!r}") from None


def measure(target: Target, load: Workload, seconds: float, processes: int = 1) -> dict[str, float]:
    """Starts requests for `seconds`, and waits for them all."""
    count = min(processes, load.streams)
    until = time.monotonic() + seconds
    with ProcessPoolExecutor(count) as pool:
        jobs = [pool.submit(client, target, load, len(range(i, load.streams, count)), until) for i in range(count)]
        timings = [timing for job in jobs for timing in job.result()]
    wall = max(timing.end for timing in timings) - min(timing.start for timing in timings)
    waits = sorted(1e3 * (timing.first - timing.start) for timing in timings)
    gaps = [1e3 * (timing.end - timing.first) / (load.new_tokens - 1) for timing in timings]
    return {
        "tokens_per_s": len(timings) * load.new_tokens / wall,
        "first_token_ms_p50": statistics.median(waits),
        "first_token_ms_p99": waits[math.ceil(0.99 * len(waits)) - 1],
        "per_token_ms_p50": statistics.median(gaps),
        "requests": len(timings),
    }
