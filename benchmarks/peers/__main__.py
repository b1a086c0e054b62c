"""Times our server, llama-server and OpenVINO in turns, and measures their accuracy. Prints a JSON line a workload."""

import argparse
import contextlib
import json
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from app.commands.bench import prompt_text
from app.commands.check import TOKENS, reference_logits, sample_tokens
from app.commands.load import WORKLOADS, Workload
from app.settings import ModelSettings
from benchmarks.peers import servers
from model.backends.cpu.backend import CpuBackend
from model.backends.probe import logits_in_pieces, mean_kl
from model.backends.step import Capacity, pages_for
from model.checkpoints import open_checkpoint
from model.machine import Weights, usable_cores
from model.networks.gpt2 import GPT

OURS = "gpt2-server"
WARM_UP = Workload(streams=16, prompt_chars=100, new_tokens=8)
OUT_OF_THE_RACE = 0.6  # a peer under this share of the other's speed gets no second round: its rounds are the longest


class Peers(NamedTuple):
    """The peers' files for one model, at 16 bits or at 8."""

    python: Path
    gguf: Path
    openvino: Path


def peers_in(folder: Path, model: str, weights: Weights) -> Peers:
    gguf = folder / f"{model}-{'q8_0' if weights == 'int8' else 'f16'}.gguf"
    openvino = folder / f"{model}-{'int8' if weights == 'int8' else 'fp16'}"
    return Peers(folder / "venv/bin/python", gguf, openvino)


@torch.no_grad()
def divergences(model: str, weights: Weights, peers: Peers) -> dict[str, float]:
    """Each side's mean KL from transformers in fp32, on the text of `gpt2-server check`."""
    checkpoint = open_checkpoint(model)
    tokens = sample_tokens(checkpoint)
    exact = reference_logits(ModelSettings(model=model), checkpoint, tokens)
    capacity = Capacity(1, TOKENS, TOKENS, pages_for(TOKENS), checkpoint.vocab_size)
    assert isinstance(checkpoint.network, GPT)
    backend = CpuBackend(checkpoint.network, capacity, usable_cores(), weights)
    result = {OURS: mean_kl(exact, logits_in_pieces(backend, tokens, TOKENS, TOKENS))}
    with tempfile.TemporaryDirectory() as folder:
        ids = Path(folder, "ids.npy")
        logits = Path(folder, "logits.npy")
        np.save(ids, tokens)
        for name, path in {"llama-server": peers.gguf, "OpenVINO": peers.openvino}.items():
            subprocess.run([peers.python, "-P", servers.IN_PROCESS, "logits", path, ids, logits], check=True)
            result[name] = mean_kl(exact, torch.from_numpy(np.load(logits)))
    return result


@contextlib.contextmanager
def running(model: str, weights: Weights, peers: Peers, text: str) -> Iterator[dict[str, servers.Side]]:
    with (
        servers.ours(model, weights, text) as ours,
        servers.openvino(peers.python, peers.openvino, text) as openvino,
        servers.llama_server(peers.gguf, usable_cores(), text) as llama,
    ):
        sides = {OURS: ours, "OpenVINO": openvino, "llama-server": llama}
        for side in sides.values():
            side(WARM_UP)
        yield sides


def race(sides: dict[str, servers.Side], load: Workload, rounds: int) -> dict[str, Any]:
    """A machine's speed drifts, so the sides take turns. The lead is the median of each round's, over the best peer."""
    rates = {name: [side(load)] for name, side in sides.items()}
    best = max(rates[name][0] for name in sides if name != OURS)
    racing = [name for name in sides if name == OURS or rates[name][0] >= OUT_OF_THE_RACE * best]
    for _ in range(rounds - 1):
        for name in racing:
            rates[name].append(sides[name](load))
    medians = {name: statistics.median(rates[name]) for name in sides}
    best_peer = max((name for name in racing if name != OURS), key=medians.__getitem__)
    leads = [ours / theirs for ours, theirs in zip(rates[OURS], rates[best_peer], strict=True)]
    return {"tokens_per_s": medians, "best_peer": best_peer, "lead": statistics.median(leads), "rounds": rates}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("folder", type=Path, help="holds the peers' venv and their converted models")
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--weights", default="int12", choices=["int12", "int8"], help="the peers get 16 bits, or 8")
    parser.add_argument("--text", type=Path, help="to cut the prompts from")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    peers = peers_in(args.folder, args.model, args.weights)
    common = {"model": args.model, "weights": args.weights, "mean_kl": divergences(args.model, args.weights, peers)}
    with running(args.model, args.weights, peers, prompt_text(args.text)) as sides:
        for workload in ("solo", "team", "long"):
            result = race(sides, WORKLOADS[workload], args.rounds)
            print(json.dumps(common | {"workload": workload} | result), flush=True)


if __name__ == "__main__":
    main()
