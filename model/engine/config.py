"""The engine's settings, once: the keywords of `LLM`, which are also the flags of `serve`. It imports no torch."""

from typing import Literal, NamedTuple

from pydantic import Field

from model.machine import Weights
from model.validation import Items, Text, Validated


class BatchSize(NamedTuple):
    max_batch: int
    step_tokens: int


# For the kernels and for plain PyTorch. A step should be over in about a tenth of a second, even on two cores.
DEFAULT_SIZES = {"cpu": BatchSize(64, 192), "cuda": BatchSize(256, 2048)}
PLAIN_SIZES = {"cpu": BatchSize(16, 128), "cuda": BatchSize(64, 1024), "mps": BatchSize(64, 256)}


class EngineConfig(Validated):
    heads: int | None = Field(
        default=None, ge=1, description="Attention heads, for a checkpoint that does not record them."
    )
    labels: Items[Text] | None = Field(
        default=None, description="A classifier's names for its classes, in order, in place of those that it records."
    )
    input_length: int | None = Field(
        default=None, ge=0, description="For a Raschka-style classifier: the tokens that its texts were padded to."
    )
    device: Literal["auto", "cpu", "cuda", "mps"] = Field(
        default="auto", description="auto takes a CUDA card if one works. mps is an Apple GPU."
    )
    weights: Weights = Field(
        default="int12", description="How the CPU kernels store matrices. int8 trades accuracy for speed."
    )
    plain: bool = Field(default=False, description="Use plain PyTorch in place of the kernels.")
    threads: int | None = Field(default=None, ge=1, description="CPU threads. By default, the usable cores.")
    max_batch: int | None = Field(
        default=None, ge=1, le=2048, description="Sequences that run at once. By default 64, or 256 on CUDA."
    )
    step_tokens: int | None = Field(
        default=None, ge=1, le=8192, description="Tokens computed in one step. By default 192, or 2048 on CUDA."
    )
    cache_tokens: int | None = Field(
        default=None, ge=1, description="Room in the key/value cache. By default, a context for each sequence."
    )
    prefix_tokens: int | None = Field(
        default=None, ge=0, description="Tokens of finished requests kept for reuse. By default 2048, or all on CUDA."
    )
