"""GPT-2 as a library. Importing this does not import torch."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from model.errors import UserError, checked_call

if TYPE_CHECKING:
    from model.data.dataset import WindowDataset, data_loader
    from model.llm import LLM
    from model.networks.bigram import Bigram
    from model.networks.config import Config
    from model.networks.gpt2 import GPT
    from model.sampling_params import SamplingParams
    from model.tokenizers.tokenizer import Tokenizer

__all__ = [
    "GPT",
    "LLM",
    "Bigram",
    "Config",
    "SamplingParams",
    "Tokenizer",
    "UserError",
    "WindowDataset",
    "build",
    "data_loader",
    "load",
    "load_tokenizer",
    "save",
]
_HOMES = {
    "LLM": "model.llm",
    "SamplingParams": "model.sampling_params",
    "Config": "model.networks.config",
    "GPT": "model.networks.gpt2",
    "Bigram": "model.networks.bigram",
    "Tokenizer": "model.tokenizers.tokenizer",
    "WindowDataset": "model.data.dataset",
    "data_loader": "model.data.dataset",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'model' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


@checked_call
def build(config: "Config | str" = "gpt2", **changes: Any) -> "GPT":
    """A new GPT, in training mode, from a config or a size's name. `changes` are fields of `Config`."""
    from model.networks.config import Config
    from model.networks.gpt2 import GPT

    return GPT(Config.of(config, **changes))


@checked_call
def load(name_or_path: str | Path, heads: int | None = None, revision: str | None = None) -> "GPT | Bigram":
    """The network of a hub name, folder or checkpoint file: fp32, on the CPU, in eval mode."""
    from model.checkpoints import load_network

    return load_network(name_or_path, heads, revision)


@checked_call
def load_tokenizer(name_or_path: str | Path = "gpt2", revision: str | None = None) -> "Tokenizer":
    """The tokenizer of a hub name, folder or file. No weights are read."""
    from model.tokenizers.tokenizer import Tokenizer, read_vocabulary

    return Tokenizer(read_vocabulary(name_or_path, revision))


@checked_call
def save(network: "GPT | Bigram", folder: str | Path, tokenizer: "str | Path | Tokenizer | None" = None) -> None:
    """Writes a Hugging Face folder, replacing files of the same names. `tokenizer` may be a name or a path."""
    from model.checkpoints import save_folder, vocabulary_of

    save_folder(network, None if tokenizer is None else vocabulary_of(tokenizer), folder)
