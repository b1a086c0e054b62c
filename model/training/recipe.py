"""Every setting that decides a run's result. Importing this does not import torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from model.errors import UserError

Precision = Literal["auto", "fp32", "bf16", "fp16"]
GivenFlags = Mapping[str, Any]  # those of a recipe's fields that the user gave

FINAL_RATE = 0.1  # of the peak


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The fields are flags of `gpt2-server train`. Saved runs hold them, so a new one needs a default."""

    model: str | None = None
    revision: str | None = None
    size: str | None = None
    bigram: bool = False
    layers: int | None = None
    width: int | None = None
    heads: int | None = None
    tokenizer: str | None = None
    column: str | None = None
    chat_template: str | None = None
    context: int
    batch_size: int = 8
    steps: int
    learning_rate: float
    warmup: int
    weight_decay: float = 0.1
    clip: float = 1.0
    dropout: float = 0.0
    validation: float = 0.1
    validation_batches: int = 16
    save_every: int
    precision: Precision = "auto"
    seed: int = 0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, float) and not math.isfinite(value):
                raise UserError(f"{flag(name)} cannot be {value}: give a finite number.")
        if self.warmup > self.steps:
            raise UserError(f"A --warmup of {self.warmup} is longer than the run's {self.steps} steps: shorten it.")

    @classmethod
    def of(cls, flags: GivenFlags) -> "Recipe":
        """Fills in the defaults that follow from the number of steps."""
        steps = flags["steps"]
        return cls(**{"warmup": steps // 10, "save_every": min(math.ceil(steps / 5), 500), **flags})

    def rate_at(self, step: int) -> float:
        """For steps counted from 1: a straight rise to the peak, then half a cosine."""
        if step <= self.warmup:
            return self.learning_rate * step / self.warmup
        left = (1 + math.cos(math.pi * (step - self.warmup) / (self.steps - self.warmup))) / 2
        return self.learning_rate * (FINAL_RATE + (1 - FINAL_RATE) * left)


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")
