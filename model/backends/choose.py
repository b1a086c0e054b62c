"""Opens the best back end that works on this machine: the device's kernels, plain PyTorch on it, or else the CPU."""

import gc
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from model.backends.base import Backend
from model.backends.devices import device_problem, explaining_out_of_memory, free_bytes_on, resolve_device
from model.backends.plain import PlainBackend
from model.backends.probe import probe
from model.backends.rebalance import rebalance
from model.backends.step import Capacity
from model.backends.weights import Network, convert_network
from model.errors import UserError, first_sentence
from model.machine import Weights
from model.networks.bigram import Bigram
from model.networks.gpt2 import GPT

log = logging.getLogger("gpt2")

# From a device, whether plain PyTorch is to run on it, and the bytes that are free there.
Sizing = Callable[[str, bool, int], Capacity]

# Errors that ruined a CUDA context, and through their tracebacks the back ends that were using it. These are never
# freed, because giving pinned memory back to a ruined context can abort the process.
_fatal_errors: list[Exception] = []


class DeviceFailure(Exception):
    """No back end can run on the device. The message is the cause, as part of a sentence."""


class Opened(NamedTuple):
    backend: Backend
    capacity: Capacity
    device: str


def open_backend(
    network: GPT | Bigram, sizing: Sizing, device: str, plain: bool, threads: int, weights: Weights
) -> Opened:
    """`network` may be on any device and in training mode. It is neither changed nor kept."""
    chosen = device if _interpreted(device) else resolve_device(device)
    try:
        return _open_on(chosen, network, sizing, plain, threads, weights)
    except DeviceFailure as failure:
        if chosen == "cpu":
            raise UserError(f"Plain PyTorch failed its check at start-up ({failure}): please report this.") from failure
        if device != "auto":
            raise UserError(f'The GPU failed during start-up ({failure}): use `device="cpu"`.') from failure
        log.warning("The CPU will be used, because the GPU failed during start-up (%s).", str(failure))
    return open_backend(network, sizing, "cpu", plain, threads, weights)


def _interpreted(device: str) -> bool:
    """Whether the CUDA kernels are to run in Triton's interpreter, which needs no card."""
    return device == "cuda" and os.environ.get("TRITON_INTERPRET") == "1"


def _open_on(device: str, network: GPT | Bigram, sizing: Sizing, plain: bool, threads: int, weights: Weights) -> Opened:
    actual = "cpu" if _interpreted(device) else device
    with explaining_out_of_memory(device):
        if isinstance(network, GPT) and device != "mps" and not plain:
            capacity = sizing(device, False, free_bytes_on(actual))
            if backend := open_kernels(network, capacity, device, threads, weights):
                return Opened(backend, capacity, device)
            gc.collect()  # what the kernels had allocated
        capacity = sizing(actual, True, free_bytes_on(actual))
        return Opened(open_plain(network, capacity, actual), capacity, actual)


def open_kernels(network: GPT, capacity: Capacity, device: str, threads: int, weights: Weights) -> Backend | None:
    """None, after a warning that says why, if they do not cover this card or shape, or get the wrong answers."""
    try:
        with _default_modes():
            reference = _on_cpu(network)
            rebalance(reference)
            backend = _build_kernels(reference, capacity, device, threads, weights)
            if not probe(backend, reference, capacity):
                raise UserError("A row's logits depend on the size of its step.")
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        # After a fault in a kernel, every CUDA call of the process fails.
        if device == "cuda" and not _interpreted(device) and device_problem(device):
            _fatal_errors.append(error)
            raise DeviceFailure(first_sentence(error)) from error
        log.warning("The fast kernels cannot be used, so plain PyTorch will serve, more slowly: %s", str(error))
        return None
    return backend


def _build_kernels(network: GPT, capacity: Capacity, device: str, threads: int, weights: Weights) -> Backend:
    # Imported here because each brings in a compiler, and the other may not be installed.
    if device == "cuda":
        from model.backends.cuda.backend import CudaBackend

        return CudaBackend(network, capacity, "cpu" if _interpreted(device) else device)
    from model.backends.cpu.backend import CpuBackend

    return CpuBackend(network, capacity, threads, weights)


def open_plain(network: GPT | Bigram, capacity: Capacity, device: str) -> Backend:
    try:
        with _default_modes():
            reference = _on_cpu(network)
            backend = PlainBackend(reference, capacity, device)
            same_bits = probe(backend, reference, capacity)
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if device == "cuda" and device_problem(device):
            _fatal_errors.append(error)
        raise DeviceFailure(first_sentence(error)) from error
    if not same_bits:
        log.warning("On this %s PyTorch rounds a row by its place in a step, so load can change the tokens.", device)
    return backend


def _on_cpu(network: Network) -> Network:
    """In fp32 and eval mode. Weights that are already so are shared, not copied."""
    return convert_network(network, lambda weight: weight.detach().to("cpu", torch.float32))


@contextmanager
def _default_modes() -> Iterator[None]:
    """Sets aside this thread's modes. A tensor made in inference mode, say, could not be written by another thread."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        yield
