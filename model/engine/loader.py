"""From a checkpoint to a ready engine: sizes the cache to the machine, and picks a back end."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from torch import nn

from model.backends.base import Backend
from model.backends.choose import open_backend
from model.backends.cpu.formats import cache_layout
from model.backends.devices import explaining_out_of_memory
from model.backends.plain import PlainBackend
from model.backends.step import PAGE, Capacity, pages_for
from model.checkpoints import Checkpoint
from model.engine.config import DEFAULT_SIZES, PLAIN_SIZES, EngineConfig
from model.engine.engine import Engine
from model.engine.model_info import ModelInfo
from model.engine.scheduler import Scheduler
from model.engine.stats import Stats
from model.engine.warm_up import warm_up
from model.errors import UserError
from model.machine import usable_cores
from model.networks.classifier import Classifier
from model.networks.gpt2 import GPT
from model.sampling_params import SamplingParams

CPU_PREFIX_TOKENS = 2048  # with these, a server of GPT-2 124M rests under 1 GB
MOST_PICKS = 256  # rows of logits held at once, unless the batch is larger


def plan_capacity(
    config: EngineConfig, checkpoint: Checkpoint, device: str, free_bytes: int, later_models: int = 0
) -> Capacity:
    """Unless told otherwise, the cache takes at most its share of half of the memory that the weights leave."""
    shape = checkpoint.network.config
    usual = (PLAIN_SIZES if config.plain else DEFAULT_SIZES)[device]
    slots = config.max_batch or min(usual.max_batch, config.step_tokens or usual.max_batch)
    rows = config.step_tokens or max(usual.step_tokens, slots)
    if rows < slots:
        raise UserError(f"`step_tokens={rows}` leaves no room for `max_batch={slots}`: each sequence needs a token.")

    value_bytes = 4 if config.plain else 2
    if device == "cpu" and not config.plain:
        page_bytes = cache_layout(shape, config.weights).page_bytes
    else:
        page_bytes = max(PAGE * shape.layers * 2 * shape.width * value_bytes, 1)
    weight_bytes = value_bytes * checkpoint.network.parameter_count()
    one_context = pages_for(shape.context)
    affordable = (free_bytes - weight_bytes) // (2 * (1 + later_models)) // page_bytes
    pages = max(one_context, min(slots * one_context, affordable))
    if config.cache_tokens:
        pages = pages_for(config.cache_tokens)
        if pages < one_context:
            raise UserError(f"`cache_tokens` must be at least the model's context of {shape.context}.")
    if (needed := weight_bytes + pages * page_bytes) > free_bytes:
        raise UserError(
            f"The model and its cache need {needed / 1e9:.1f} GB, and {free_bytes / 1e9:.1f} GB are free on {device}: "
            "free some memory, lower `cache_tokens` or choose a smaller model."
        )
    picks = max(slots, min(rows, MOST_PICKS))
    return Capacity(slots, rows, picks, pages, checkpoint.vocab_size)


def set_own_torch_threads(count: int) -> None:
    """For the calling thread alone. PyTorch also makes the count the default of later threads, so that is put back."""
    torch.get_num_threads()  # or this thread would still take up the default at its first operation
    with ThreadPoolExecutor(1) as other_thread:
        default = other_thread.submit(torch.get_num_threads).result()
        torch.set_num_threads(count)
        other_thread.submit(torch.set_num_threads, default).result()


def _checked_defaults(checkpoint: Checkpoint) -> dict[str, int | float]:
    try:
        return SamplingParams.parse(checkpoint.sampling_defaults).given()
    except UserError as error:
        raise UserError(f"Correct the generation_config.json of {checkpoint.name}. {error}") from None


def _checked_classifier(checkpoint: Checkpoint, config: EngineConfig) -> Classifier | None:
    if checkpoint.classifier:
        return checkpoint.classifier.completed(config.labels, config.input_length, checkpoint.network.config.context)
    if config.labels or config.input_length:
        raise UserError(f"{checkpoint.name} is not a classifier: leave out `labels` and `input_length`.")
    return None


def _copy_last_norm(network: GPT, device: torch.device) -> nn.LayerNorm:
    ln_f = network.ln_f
    copy = nn.LayerNorm(network.config.width, ln_f.eps, bias=ln_f.bias is not None, device=device, dtype=torch.float32)
    copy.load_state_dict(dict(ln_f.named_parameters()))
    return copy.requires_grad_(False)


def describe_model(checkpoint: Checkpoint, device: str, backend: Backend, capacity: Capacity) -> ModelInfo:
    return ModelInfo(
        name=checkpoint.name,
        hub_id=checkpoint.hub_id,
        context=checkpoint.network.config.context,
        vocab_size=checkpoint.vocab_size,
        vocabulary=checkpoint.vocabulary,
        end_ids=checkpoint.end_ids,
        sampling_defaults=_checked_defaults(checkpoint),
        device=device,
        backend=backend.description,
        max_batch=capacity.slots,
        width=checkpoint.network.config.width if isinstance(checkpoint.network, GPT) else 0,
        classifier=checkpoint.classifier,
    )


def open_engine(
    checkpoint: Checkpoint, config: EngineConfig, stats: Stats | None = None, later_models: int = 0
) -> Engine:
    """Call it on the thread that will run the engine: it sets that thread's number of PyTorch threads.

    The cache leaves room for the `later_models` that will share the device.
    """
    checkpoint = replace(checkpoint, classifier=_checked_classifier(checkpoint, config))
    threads = min(config.threads or sys.maxsize, usable_cores())
    set_own_torch_threads(threads)

    def sizing(device: str, plain: bool, free_bytes: int) -> Capacity:
        return plan_capacity(config.model_copy(update={"plain": plain}), checkpoint, device, free_bytes, later_models)

    backend, capacity, device = open_backend(
        checkpoint.network, sizing, config.device, config.plain, threads, config.weights
    )
    if not (isinstance(backend, PlainBackend) and device == "cpu"):  # PyTorch's threads would only spin
        set_own_torch_threads(1)

    prefix_tokens = config.prefix_tokens
    if prefix_tokens is None:
        prefix_tokens = CPU_PREFIX_TOKENS if device == "cpu" else capacity.pages * PAGE
    model = describe_model(checkpoint, device, backend, capacity)
    last_norm = _copy_last_norm(checkpoint.network, backend.device) if isinstance(checkpoint.network, GPT) else None
    engine = Engine(model, backend, Scheduler(capacity, model.context, pages_for(prefix_tokens)), stats, last_norm)
    if device != "cpu":
        with explaining_out_of_memory(device):
            for staging in engine.stagings:
                warm_up(backend, staging, capacity, model.context)
    return engine
