"""Saves a network and its vocabulary as a Hugging Face folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from model.checkpoints.assemble import is_block_matrix, skeleton
from model.checkpoints.describe import ACTIVATIONS, HUGGING_FACE_KEYS
from model.checkpoints.folders import CONFIG, WEIGHTS
from model.files import replacing, write_json
from model.networks.bigram import Bigram
from model.networks.config import Config
from model.networks.gpt2 import GPT
from model.tokenizers import huggingface
from model.tokenizers.vocabulary import Vocabulary


def save_folder(network: GPT | Bigram, vocabulary: Vocabulary | None, folder: str | Path) -> None:
    """Each file is replaced whole, the weights last: a folder that has them has the rest."""
    folder = Path(folder)
    tensors = {name: tensor.to("cpu", torch.float32) for name, tensor in network.state_dict().items()}
    if isinstance(network, Bigram):
        config = {"model_type": "bigram", "vocab_size": network.config.vocab_size}
    else:
        config, tensors = _config_json(network.config, vocabulary), _rearranged(tensors, network.config)
    if vocabulary is not None:
        huggingface.write(vocabulary, folder)
    write_json(folder / CONFIG, config)
    write_tensors(folder / WEIGHTS, tensors, {"format": "pt"})


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    with replacing(path) as partial:
        try:
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, partial, metadata)
        except SafetensorError as error:  # how it reports a full disk
            raise OSError(str(error)) from error


def _config_json(config: Config, vocabulary: Vocabulary | None) -> dict[str, Any]:
    roles = ("bos_token", "eos_token", "pad_token")
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        **{key: getattr(config, field) for field, key in HUGGING_FACE_KEYS.items()},
        "activation_function": next(name for name, ours in ACTIVATIONS.items() if ours == config.activation),
        "embd_pdrop": config.dropout,
        "attn_pdrop": config.dropout,
        **{f"{role}_id": vocabulary.id_of(role) if vocabulary else None for role in roles},
        # transformers always has biases. These two tell our reader which are only zeros written for its sake.
        "bias": config.bias,
        "qkv_bias": config.qkv_bias,
    }


def _rearranged(tensors: dict[str, Tensor], config: Config) -> dict[str, Tensor]:
    arranged = {}
    for name, model in skeleton(GPT, replace(config, bias=True, qkv_bias=True)).state_dict().items():
        tensor = tensors[name] if name in tensors else torch.zeros(model.shape)
        if name != "lm_head.weight":
            arranged[f"transformer.{name}"] = tensor.T if is_block_matrix(name, tensor) else tensor
        elif not config.tied_head:
            arranged[name] = tensor
    return arranged
