"""Which devices work. `torch.cuda.is_available()` is true even for a card that this PyTorch has no code for."""

import logging
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from model.errors import UserError, first_sentence
from model.machine import free_memory

log = logging.getLogger("gpt2")


def try_operation(device: str) -> None:
    """Runs a kernel and waits for it. Raises whatever PyTorch raises if that cannot be done."""
    with warnings.catch_warnings(action="ignore"):  # PyTorch's warnings only repeat the error, at length
        torch.ones(8, dtype=torch.float32, device=device).add(1).cpu()


def has_gpu_driver() -> bool:
    """Whether NVIDIA's driver or ROCm is installed, whatever PyTorch can see."""
    return bool(shutil.which("nvidia-smi") or shutil.which("rocm-smi")) or Path("/dev/nvidiactl").exists()


def device_problem(device: str) -> str | None:
    """Why "cuda" or "mps" cannot be used and what to do about it, as the start of a sentence. None if it works."""
    if not getattr(torch.backends, device).is_built():
        return f"PyTorch {torch.__version__} was built without {device.upper()}: install a build that has it"
    try:
        try_operation(device)
    except torch.OutOfMemoryError:
        return "The GPU has no memory free: stop what is using it"
    except Exception as error:
        cause = first_sentence(error)
        return f"PyTorch {torch.__version__} cannot use the GPU ({cause}): install a driver and a build that suit it"
    return None


def resolve_device(device: str) -> str:
    """Turns "auto" into "cuda" if a card works, and otherwise into "cpu". A GPU that was asked for has to work."""
    if device == "cpu":
        return device
    gpu = "cuda" if device == "auto" else device
    problem = device_problem(gpu)
    if problem is None:
        return gpu
    if device != "auto":
        raise UserError(f'{problem}, or use `device="cpu"`.')
    if has_gpu_driver():
        log.warning("The CPU will be used, although this machine seems to have a GPU. %s.", problem)
    return "cpu"


def free_bytes_on(device: str) -> int:
    if device == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]
    if device == "mps":  # it shares the machine's memory
        return min(free_memory(), torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory())
    return free_memory()


@contextmanager
def explaining_out_of_memory(device: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise UserError(f"The {device} ran out of memory: lower `cache_tokens` or choose a smaller model.") from None
