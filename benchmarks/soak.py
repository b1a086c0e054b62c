"""200,000 mixed requests to a tiny model, among bursts and killed workers. Each reply must be the one it got alone."""

import asyncio
import json
import random
import re
import tempfile
import time
from collections import Counter
from itertools import cycle
from typing import Any
from urllib.parse import urlsplit

import httpx
import torch
import uvloop

import model
from app.commands.launch import Launched
from benchmarks.bursts import Burst, bursts, send_burst
from benchmarks.common import Table, excerpt, processes, resident_megabytes, serving

REQUESTS = 200_000
ROUNDS = 10
CLIENTS = 48
DISTINCT = 600
BURST_SECONDS = 1.5
OPTIONS: list[dict[str, Any]] = [
    {"temperature": 0},
    {"top_k": 40, "top_p": 0.9},
    {"typical_p": 0.8, "min_p": 0.01},
    {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "logit_bias": {"11": 2}},
    {"stop": [" the", "."], "token_healing": True},
    {"logprobs": 2, "top_n_tokens": 2},
]
INVALID = [b"{", b'{"prompt": [50257]}', b'{"prompt": "a", "temperature": NaN}', b'{"prompt": "\\ud83d"}']
VARYING = re.compile(rb'"id": "cmpl-\w+"|"created": \d+')
LONG = json.dumps({"prompt": "Hello", "max_tokens": 500, "ignore_eos": True}).encode()
Request = tuple[str, dict[str, Any]]


def new_request(seed: int) -> Request:
    prompt = excerpt(random.choice([5, 20, 60, 300]))
    tokens = random.randint(1, 8)
    options = random.choice(OPTIONS) | {"seed": seed}
    path = random.choice(["/generate", "/v1/completions", "/"])
    body: dict[str, Any]
    if path == "/":
        body = {"inputs": prompt, "parameters": options | {"max_new_tokens": tokens, "details": True}}
        body["parameters"].pop("logprobs", None)
    else:
        body = {"prompt": prompt, "max_tokens": tokens} | options
        body.pop("top_n_tokens", None)
    return path, body | {"stream": random.random() < 0.5}


async def exchange(url: str, path: str, payload: bytes, leave: bool = False) -> tuple[int, bytes]:
    """The status and the body. In HTTP/1.0 a reply is all that comes before the connection closes."""
    address = urlsplit(url)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    try:
        writer.write(b"POST %b HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (path.encode(), len(payload), payload))
        if leave:
            await asyncio.sleep(0.002)
            return 0, b""
        head, _, body = (await reader.read()).partition(b"\r\n\r\n")
    finally:
        writer.transport.abort()
    return int(head[9:12] or 0), VARYING.sub(b"", body)


class Soak:
    def __init__(self, server: Launched) -> None:
        self.server = server
        self.expected: list[tuple[str, bytes, bytes]] = []
        self.outcomes: Counter[str] = Counter()
        self.killed_at = 0.0

    async def ask_each_alone(self) -> None:
        for path, body in map(new_request, range(DISTINCT)):
            payload = json.dumps(body).encode()
            status, reply = await exchange(self.server.url, path, payload)
            assert status == 200, reply
            self.expected.append((path, payload, reply))

    async def send(self, number: int) -> str:
        """A tenth of the requests are invalid, and a tenth are left by their clients."""
        url = self.server.url
        if number % 10 == 1:
            await exchange(url, "/generate", LONG, leave=True)
            return "left"
        is_invalid = number % 10 == 0
        path, payload, expected = (
            ("/generate", random.choice(INVALID), b"") if is_invalid else random.choice(self.expected)
        )
        started = time.monotonic()
        try:
            status, reply = await exchange(url, path, payload)
        except ConnectionError:
            status = 0
            reply = b""
        if is_invalid and status == 400:
            return "invalid"
        if status == 200 and reply == expected:
            return "right"
        if status == 429:
            return "busy"
        was_open_at_the_kill = started < self.killed_at + 0.5
        return "cut" if was_open_at_the_kill and status in (0, 200) and expected.startswith(reply) else "wrong"

    async def disturb(self, burst: Burst) -> None:
        await asyncio.sleep(1)
        self.killed_at = time.monotonic()
        processes(self.server)[2].kill()  # the older worker
        await asyncio.sleep(2)
        await send_burst(self.server.url, burst, BURST_SECONDS)

    async def round(self, burst: Burst) -> None:
        numbers = iter(range(REQUESTS // ROUNDS))

        async def client() -> None:
            for number in numbers:
                outcome = await self.send(number)
                self.outcomes[outcome] += 1

        await asyncio.gather(self.disturb(burst), *(client() for _ in range(CLIENTS)))


def still_held(http: httpx.Client) -> float:
    names = "vllm:num_requests|vllm:kv_cache_usage|gpt2:request_memory"
    return sum(map(float, re.findall(rf"^(?:{names})\S+ (\S+)", http.get("/metrics").text, re.MULTILINE)))


def run() -> Table:
    outcomes = {
        "right": "Right",
        "wrong": "Wrong",
        "invalid": "Invalid",
        "left": "Left",
        "busy": "429",
        "cut": "Cut by a kill",
    }
    yield ["Requests", *outcomes.values(), "Held after", "Open files", "Memory at rest"]
    random.seed(0)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        model.save(model.build(width=16, layers=2, heads=1), folder, tokenizer="gpt2")
        with serving(folder, "--workers=2", "--threads=1") as (server, http):
            soak = Soak(server)
            uvloop.run(soak.ask_each_alone())
            for _, burst in zip(range(ROUNDS), cycle(bursts().values())):
                uvloop.run(soak.round(burst))
                time.sleep(3)
                counts = (f"{soak.outcomes[name]:,}" for name in outcomes)
                files = sum(process.num_fds() for process in processes(server))
                memory = f"{resident_megabytes(server):.0f} MB"
                yield [f"{soak.outcomes.total():,}", *counts, f"{still_held(http):g}", str(files), memory]
