"""What GPT and the bigram have in common: everything that needs only `forward`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from model.errors import UserError, checked_call
from model.networks.config import Config
from model.networks.ops import CachedOps
from model.networks.sampling import sample
from model.validation import Count, Fraction, NonNegative, Positive, Seed, checked

ATTENTION = {
    "auto": None,
    "math": SDPBackend.MATH,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


class LanguageModel(nn.Module):
    """A subclass's `forward(ids, ops=None)` turns token ids [B, T] into fp32 logits [B, T, V]."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        if not isinstance(config, Config):
            raise UserError(f"`config` must be a model.Config, not a {type(config).__name__}.")
        self.config = config
        self.window = config.context  # how many of the newest tokens the next one can depend on
        self.compute_dtype = torch.float32
        self.attention = "auto"

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @checked_call
    def parameter_count(self, embeddings: bool = True) -> int:
        """A tied head is the token embedding, so it is counted once, or left out with it."""
        tables = sum(module.weight.numel() for module in self.modules() if isinstance(module, nn.Embedding))
        return sum(parameter.numel() for parameter in self.parameters()) - (0 if embeddings else tables)

    @checked_call
    def compute_with(self, dtype: torch.dtype | None = None, attention: str | None = None) -> Self:
        """Sets the dtype of the matrix products and the SDPA implementation. The weights stay as they are."""
        if dtype not in (None, torch.float32, torch.float16, torch.bfloat16):
            raise UserError(f"{dtype!r} is no compute dtype: choose torch.float32, torch.float16 or torch.bfloat16.")
        if attention not in (None, *ATTENTION):
            raise UserError(f"There is no attention called {attention!r}: choose from {', '.join(ATTENTION)}.")
        self.compute_dtype = dtype or self.compute_dtype
        self.attention = attention or self.attention
        return self

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.compute_dtype != torch.float32:
                stack.enter_context(torch.autocast(self.device.type, self.compute_dtype))
            if (implementation := ATTENTION[self.attention]) is not None:
                stack.enter_context(sdpa_kernel(implementation))
            try:
                yield
            except RuntimeError as error:
                if not str(error).startswith(("No viable backend", "No available kernel")):
                    raise
                raise UserError(
                    f"PyTorch has no {self.attention} attention on {self.device.type} for this dtype, head width "
                    "and dropout: choose auto or math."
                ) from error

    @checked_call
    @torch.no_grad()
    def generate(
        self,
        ids: Tensor,
        max_new_tokens: int = 64,
        *,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        typical_p: float = 1.0,
        seed: int | None = None,
        eos_id: int | None = None,
        vocab_size: int | None = None,
    ) -> Tensor:
        """Prompts [B, T] with their continuations [B, T + new]. Dropout is off, whatever the module's mode.

        A row that has drawn `eos_id` repeats it until every row has. Ids from `vocab_size` up are never drawn.
        """
        self._check_prompts(ids)
        max_new_tokens = checked("max_new_tokens", max_new_tokens, Count)
        temperature = checked("temperature", temperature, NonNegative)
        top_k = checked("top_k", top_k, Count)
        top_p = checked("top_p", top_p, Fraction)
        min_p = checked("min_p", min_p, Fraction)
        typical_p = checked("typical_p", typical_p, Fraction)
        seed = checked("seed", seed, Seed | None)
        eos_id = checked("eos_id", eos_id, Count | None)
        vocab_size = checked("vocab_size", vocab_size, Positive | None)

        generator = None if seed is None else torch.Generator(self.device).manual_seed(seed)
        tokens = nn.functional.pad(ids.to(self.device, torch.long), (0, max_new_tokens))
        ended = torch.zeros(len(tokens), dtype=torch.bool, device=self.device)
        ops = CachedOps(self.config, room=min(tokens.shape[1], self.window))
        with self._computing():  # around the loop too, so that autocast converts each weight once
            for end in range(ids.shape[1], tokens.shape[1]):
                cropped = max(0, end - self.window)
                if cropped:  # every token has a new position, so nothing in the cache holds
                    ops.start = 0
                logits = self(tokens[:, cropped + ops.start : end], ops)[:, -1, :vocab_size]
                ops.start = end
                tokens[:, end] = sample(logits, temperature, top_k, top_p, min_p, typical_p, generator)
                if eos_id is not None:
                    ended = tokens[:, end].masked_fill_(ended, eos_id) == eos_id
                    if ended.all():
                        return tokens[:, : end + 1].contiguous()
        return tokens

    def _check_prompts(self, ids: Tensor) -> None:
        if not isinstance(ids, Tensor):
            raise UserError(
                f"`ids` must be a tensor, not a {type(ids).__name__}: use torch.tensor([tokenizer.encode(text)]), "
                "or model.LLM, which takes text."
            )
        if ids.ndim != 2 or not ids.numel() or ids.is_floating_point() or ids.is_complex():
            raise UserError(f"The prompts must be integers [batch, tokens], not {ids.dtype} {list(ids.shape)}.")
        if ids.long().min() < 0 or ids.long().max() >= self.config.vocab_size:
            raise UserError(f"A prompt has an id outside 0 to {self.config.vocab_size - 1}: use the model's tokenizer.")
