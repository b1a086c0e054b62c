"""From settings to a ready engine: loads the model, sizes the cache to the machine and picks a back end."""

import gc
import sys
from dataclasses import replace

import torch

from app.engine.engine import Engine
from app.engine.messages import ModelInfo
from app.engine.scheduler import Scheduler
from app.metrics import Ledger
from app.settings import EngineSettings
from model.backends.base import Backend
from model.backends.choose import open_kernels, resolve_device
from model.backends.plain import PlainBackend
from model.backends.step import PAGE, Capacity, pages_for
from model.checkpoints import Checkpoint, open_checkpoint
from model.errors import UserError
from model.machine import free_memory, usable_cores
from model.networks.gpt2 import GPT

# max_batch and step_tokens. A step should be over in about a tenth of a second even on two cores.
DEFAULTS = {"cpu": (64, 192), "cuda": (256, 2048), "plain": (16, 16)}
CPU_PREFIX_TOKENS = 2048  # with these, a server of GPT-2 124M rests under 1 GB
MOST_PICKS = 256  # rows of logits held at once, unless the batch is larger


def plan_capacity(settings: EngineSettings, checkpoint: Checkpoint, device: str, free_bytes: int) -> Capacity:
    """Unless told otherwise, the cache takes at most half of the memory that the weights leave."""
    config = checkpoint.network.config
    slots, rows = DEFAULTS["plain" if settings.plain else device]
    slots = settings.max_batch or min(slots, settings.step_tokens or slots)
    rows = settings.step_tokens or max(rows, slots)
    if rows < slots:
        raise UserError(f"--step-tokens {rows} leaves no room for --max-batch {slots}: each sequence needs a token.")

    value_bytes, one_context = 4 if settings.plain else 2, pages_for(config.context)
    page_bytes = max(PAGE * config.layers * 2 * config.width * value_bytes, 1)
    weight_bytes = value_bytes * sum(parameter.numel() for parameter in checkpoint.network.parameters())
    pages = max(one_context, min(slots * one_context, (free_bytes - weight_bytes) // 2 // page_bytes))
    if settings.cache_tokens:
        pages = pages_for(settings.cache_tokens)
        if pages < one_context:
            raise UserError(f"--cache-tokens must be at least the model's context of {config.context}.")
    if (needed := weight_bytes + pages * page_bytes) > free_bytes:
        raise UserError(
            f"The model and its cache need {needed / 1e9:.1f} GB, and {free_bytes / 1e9:.1f} GB are free on {device}: "
            "free some memory, lower --cache-tokens or choose a smaller model."
        )
    return Capacity(slots, rows, max(slots, min(rows, MOST_PICKS)), pages, checkpoint.vocab_size)


def free_bytes_on(device: str) -> int:
    if device == "cpu":
        return free_memory()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]


def open_backend(
    settings: EngineSettings, checkpoint: Checkpoint, device: str, threads: int
) -> tuple[Backend, Capacity]:
    if isinstance(checkpoint.network, GPT) and not settings.plain:
        capacity = plan_capacity(settings, checkpoint, device, free_bytes_on(device))
        if backend := open_kernels(checkpoint.network, capacity, device, threads, settings.weights):
            return backend, capacity
        gc.collect()  # what the kernels had allocated
    capacity = plan_capacity(replace(settings, plain=True), checkpoint, device, free_bytes_on(device))
    return PlainBackend(checkpoint.network, capacity, device), capacity


def open_engine(settings: EngineSettings, ledger: Ledger | None = None) -> tuple[Engine, ModelInfo]:
    device, threads = resolve_device(settings.device), min(settings.threads or sys.maxsize, usable_cores())
    torch.set_num_threads(threads)
    checkpoint = open_checkpoint(settings.model, settings.heads, settings.tokenizer)
    context = checkpoint.network.config.context
    try:
        backend, capacity = open_backend(settings, checkpoint, device, threads)
    except (MemoryError, torch.OutOfMemoryError):
        raise UserError(f"The {device} ran out of memory: lower --cache-tokens or choose a smaller model.") from None
    if not isinstance(backend, PlainBackend):  # PyTorch's threads would only spin, against the kernels' own
        torch.set_num_threads(1)

    prefix_tokens = settings.prefix_tokens
    if prefix_tokens is None:
        prefix_tokens = CPU_PREFIX_TOKENS if device == "cpu" else capacity.pages * PAGE
    vocabulary = checkpoint.vocabulary
    eos_id = vocabulary.eos_id if vocabulary else None
    scheduler = Scheduler(capacity, context, eos_id, pages_for(prefix_tokens), backend.spare_rows)
    info = ModelInfo(
        name=checkpoint.name,
        hub_id=checkpoint.hub_id,
        context=context,
        vocab_size=checkpoint.vocab_size,
        vocabulary=vocabulary,
        device=device,
        backend=backend.description,
        max_batch=capacity.slots,
    )
    return Engine(backend, scheduler, settings.max_queue, ledger or Ledger(), vocabulary), info
