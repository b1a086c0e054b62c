"""Opens the kernels for a device, and checks that they give the right answers on this machine."""

import logging

import numpy as np
import torch
from torch import Tensor

from model.backends.base import Backend
from model.backends.step import Capacity, Draws, Step, pages_for
from model.errors import UserError
from model.machine import Weights
from model.networks.gpt2 import GPT

log = logging.getLogger("gpt2")

PROBE_TOKENS = 8
PROBE_LIMIT = 0.02  # mean KL. It tells a broken kernel from rounding; `gpt2-server check` measures the rounding


def resolve_device(device: str) -> str:
    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        cause = "finds no CUDA card" if torch.version.cuda else "was built without CUDA"
        raise UserError(f"PyTorch {cause}: check the driver and the PyTorch build, or use --device cpu.")
    return device


def mean_kl(exact: Tensor, logits: Tensor) -> float:
    """The mean Kullback-Leibler divergence, in nats, of rows of logits from the exact ones."""
    exact, logits = (rows.cpu().double().log_softmax(-1) for rows in (exact, logits))
    return float((exact.exp() * (exact - logits)).sum(-1).mean())


def lone_step(tokens: list[int], start: int, context: int) -> Step:
    """A piece of one sequence, kept in the cache's first pages. Every row is picked; the first draws greedily."""
    rows = np.arange(len(tokens), dtype=np.int32)
    table = np.arange(pages_for(context), dtype=np.int32)[None]
    return Step(np.array(tokens, np.int32), start + rows, 0 * rows, table, rows, Draws.greedy(1))


@torch.no_grad()
def _probe(backend: Backend, network: GPT, capacity: Capacity) -> None:
    count = min(PROBE_TOKENS, network.config.context, capacity.rows)
    tokens = [(464 + 257 * i) % capacity.vocab_size for i in range(count)]
    step = lone_step(tokens, 0, network.config.context)
    step.draws.temperatures[0], step.draws.top_ks[0] = 1, 1  # takes the sampler's long way to a known result
    logits = backend.forward(step)
    divergence = mean_kl(network(torch.tensor([tokens]))[0, :, : capacity.vocab_size], logits)
    if not divergence < PROBE_LIMIT:
        raise UserError(f"Their logits differ from plain PyTorch's (mean KL {divergence:.2g}).")
    first = logits[0].clone()
    if first[int(backend.draw(step)[0])] != first.max():
        raise UserError("Their sampler misses the likeliest token.")


def _fast_backend(network: GPT, capacity: Capacity, device: str, threads: int, weights: Weights) -> Backend:
    # Imported here because each brings in a compiler, and the other may not be installed.
    if device == "cuda":
        from model.backends.cuda.backend import CudaBackend

        return CudaBackend(network, capacity)
    from model.backends.cpu.backend import CpuBackend

    return CpuBackend(network, capacity, threads, weights)


def open_kernels(network: GPT, capacity: Capacity, device: str, threads: int, weights: Weights) -> Backend | None:
    """None, after a warning that says why, if they do not cover this card or shape, or get the wrong answers."""
    try:
        backend = _fast_backend(network, capacity, device, threads, weights)
        _probe(backend, network, capacity)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        log.warning("The fast kernels cannot be used, so plain PyTorch will serve, far more slowly: %s", str(error))
        return None
    return backend
