"""Starts each side of the comparison. While it runs, a side is a function from a workload to its tokens a second."""

import contextlib
import json
import random
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx

from app.commands.launch import launch
from app.commands.load import SAMPLED, Target, Workload, measure

SECONDS = 2.5  # for which a round starts requests; it then waits for them all
IN_PROCESS = Path(__file__).with_name("in_process.py")

Side = Callable[[Workload], float]


def over_http(url: str, text: str) -> Side:
    return lambda load: measure(Target(url, text), load, SECONDS)["tokens_per_s"]


@contextlib.contextmanager
def ours(model: str, weights: str, text: str) -> Iterator[Side]:
    with launch(model, "--device=cpu", f"--weights={weights}") as server:
        side = over_http(server.url, text)

        def rate(load: Workload) -> float:
            # Unlike the peers, it gives its cache's memory back while it is idle. One untimed wave takes it again.
            measure(Target(server.url, text), load, seconds=0)
            return side(load)

        yield rate


@contextlib.contextmanager
def llama_server(file: Path, threads: int, text: str) -> Iterator[Side]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flash_attention = "on" if "f16" in file.name else "off"  # whichever is quicker
    flags = f"--host 127.0.0.1 --port {port} -t {threads} -np 32 -c 32768 --cache-ram 0 -fa {flash_attention}"
    command = ["llama-server", "-m", str(file), *flags.split()]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while not is_ready(url):
                if process.poll() is not None:
                    raise subprocess.CalledProcessError(process.returncode, command)
                time.sleep(0.2)
            yield over_http(url, text)
        finally:
            process.terminate()


def is_ready(url: str) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{url}/health").is_success
    return False


@contextlib.contextmanager
def openvino(python: Path, folder: Path, text: str) -> Iterator[Side]:
    """It pays for no HTTP and no streaming. It gets all the streams' prompts at once, in waves."""
    command: list[str | Path] = [python, "-P", IN_PROCESS, "generate", folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def rate(load: Workload) -> float:
            assert process.stdin and process.stdout
            start = time.monotonic()
            tokens = 0
            while (seconds := time.monotonic() - start) < SECONDS:
                places = random.sample(range(len(text) - load.prompt_chars), load.streams)
                prompts = [text[place : place + load.prompt_chars] for place in places]
                request = {"prompts": prompts, "max_new_tokens": load.new_tokens, **SAMPLED}
                print(json.dumps(request), file=process.stdin, flush=True)
                if process.stdout.readline() != "\n":
                    raise RuntimeError("OpenVINO has failed.")
                tokens += load.streams * load.new_tokens
            return tokens / seconds

        yield rate
