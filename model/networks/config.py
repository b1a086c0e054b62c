"""The shape of a network. Importing this does not import torch."""

from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self

import msgspec

from model.errors import UserError
from model.validation import Count, Fraction, NonNegative, Positive, checked

Activation = Literal["gelu_tanh", "gelu_erf", "relu"]

# name: (width, layers, heads)
SIZES = {
    "distilgpt2": (768, 6, 12),
    "gpt2": (768, 12, 12),
    "gpt2-medium": (1024, 24, 16),
    "gpt2-large": (1280, 36, 20),
    "gpt2-xl": (1600, 48, 25),
}

# What transformers and nanoGPT call some of the fields.
_OUR_NAMES = {
    "n_layer": "layers",
    "n_head": "heads",
    "n_embd": "width",
    "n_inner": "mlp_width",
    "n_positions": "context",
    "block_size": "context",
}


@dataclass(frozen=True, kw_only=True)
class Config:
    """The defaults are GPT-2 124M."""

    vocab_size: Positive = 50257
    context: Positive = 1024
    width: Positive = 768
    layers: Count = 12
    heads: Positive = 12
    mlp_width: Count | None = None  # four times the width if not given
    activation: Activation = "gelu_tanh"
    eps: NonNegative = 1e-5
    bias: bool = True  # on the norms, and on every projection except Q/K/V and the head
    qkv_bias: bool = True
    head_bias: bool = False
    tied_head: bool = True
    scale_by_head_width: bool = True  # attention scores are divided by sqrt(head width)
    scale_by_layer: bool = False  # and those of layer i, counted from 0, by i + 1
    dropout: Fraction = 0.0

    def __new__(cls, *values: object, **named: object) -> Self:
        """Explains a wrong field, where the generated `__init__` would raise a TypeError."""
        names = [field.name for field in fields(cls)]
        if values:
            raise UserError("A Config's fields are given by name, as in Config(width=64, heads=2).")
        for name in named:
            if name not in names:
                advice = f"use `{_OUR_NAMES[name]}`" if name in _OUR_NAMES else f"its fields are {', '.join(names)}"
                raise UserError(f"A Config has no `{name}`: {advice}.")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for field in fields(self):
            object.__setattr__(self, field.name, checked(field.name, getattr(self, field.name), field.type))
        if self.width % self.heads:
            raise UserError(f"A width of {self.width} cannot be split into {self.heads} heads.")

    @classmethod
    def of(cls, config: "Config | str", **changes: Any) -> "Config":
        """A config, or that of a size's name, with some fields changed."""
        if not isinstance(config, Config | str):
            raise UserError(f"`config` must be a model.Config or a size's name, not a {type(config).__name__}.")
        return replace(cls.of_size(config) if isinstance(config, str) else config, **changes)

    @classmethod
    def of_size(cls, name: str) -> "Config":
        if not isinstance(name, str) or name not in SIZES:
            raise UserError(f"There is no size called {name!r}: choose from {', '.join(SIZES)}.")
        width, layers, heads = SIZES[name]
        return cls(width=width, layers=layers, heads=heads)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Config":
        try:
            values = msgspec.json.decode(text, type=dict)
            if unknown := sorted(values.keys() - {field.name for field in fields(cls)}):
                raise UserError(f"A Config has no {unknown[0]!r}: open a Hugging Face folder with model.load.")
            return msgspec.convert(values, cls)
        except (msgspec.DecodeError, TypeError) as error:
            raise UserError(f"This is not a Config's JSON ({error}): write it with to_json.") from error

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self)).decode()

    @property
    def head_width(self) -> int:
        return self.width // self.heads

    @property
    def hidden_width(self) -> int:
        return self.mlp_width or 4 * self.width

    def attention_scale(self, layer: int) -> float:
        """What the scores of `layer` are multiplied by before the softmax."""
        scale = self.head_width**-0.5 if self.scale_by_head_width else 1.0
        return scale / (layer + 1) if self.scale_by_layer else scale
