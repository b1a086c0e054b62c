"""Saves a network and its vocabulary as a Hugging Face folder."""

import filecmp
import os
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
from model.checkpoints.generation import GENERATION_CONFIG
from model.errors import UserError
from model.files import replacing, staging, write_json
from model.networks.bigram import Bigram
from model.networks.config import Config
from model.networks.gpt2 import GPT
from model.tokenizers import huggingface
from model.tokenizers.vocabulary import Vocabulary


def save_folder(
    network: GPT | Bigram,
    vocabulary: Vocabulary | None,
    folder: str | Path,
    generation_config: dict[str, Any] | None = None,
) -> None:
    """No file is replaced until all are on disk, so a save that fails leaves the model that was there."""
    if not isinstance(network, GPT | Bigram):
        raise UserError(f"`network` must be a model.GPT or model.Bigram, not a {type(network).__name__}.")
    if not isinstance(folder, str | os.PathLike):
        raise UserError(f"`folder` must be a path, not a {type(folder).__name__}.")
    with staging(Path(folder)) as stage:
        write_model(network, vocabulary, stage, generation_config)
        move_into_place(stage)


def write_model(
    network: GPT | Bigram, vocabulary: Vocabulary | None, folder: Path, generation_config: dict[str, Any] | None
) -> None:
    tensors = {name: tensor.to("cpu", torch.float32) for name, tensor in network.state_dict().items()}
    config = network.config
    if isinstance(network, Bigram):
        write_json(
            folder / CONFIG,
            {"model_type": "bigram", "vocab_size": config.vocab_size, "eos_token_id": vocabulary and vocabulary.eos_id},
        )
    else:
        if config.head_bias:
            tensors = _without_head_bias(tensors)
            config = replace(config, head_bias=False, tied_head=False)
        tensors = _rearranged(tensors, config)
        write_json(folder / CONFIG, _config_json(config, vocabulary))
    if vocabulary is not None:
        huggingface.write(vocabulary, folder)
    if generation_config:
        write_json(folder / GENERATION_CONFIG, generation_config)
    write_tensors(folder / WEIGHTS, tensors, {"format": "pt"})


def move_into_place(stage: Path) -> None:
    """Moves a staged model into the folder above, the weights last: a folder that has them has the rest."""
    folder = stage.parent
    others = sorted(path.name for path in stage.iterdir() if path.name != WEIGHTS)
    if not all((folder / name).exists() and filecmp.cmp(stage / name, folder / name, shallow=False) for name in others):
        (folder / WEIGHTS).unlink(missing_ok=True)  # another model's weights must never stand beside these files
    for name in (*others, WEIGHTS):
        (stage / name).replace(folder / name)


def write_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    separate = {}
    seen = set()
    for name, tensor in tensors.items():  # safetensors refuses tensors that share memory
        tensor = tensor.contiguous()
        storage = tensor.untyped_storage().data_ptr()
        separate[name] = tensor.clone() if storage in seen else tensor
        seen.add(storage)
    with replacing(path) as partial:
        try:
            save_file(separate, partial, metadata)
        except SafetensorError as error:  # how it reports a full disk
            raise OSError(str(error)) from error


def _config_json(config: Config, vocabulary: Vocabulary | None) -> dict[str, Any]:
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        **{key: getattr(config, field) for field, key in HUGGING_FACE_KEYS.items()},
        "activation_function": next(name for name, ours in ACTIVATIONS.items() if ours == config.activation),
        "embd_pdrop": config.dropout,
        "attn_pdrop": config.dropout,
        "bos_token_id": vocabulary and vocabulary.id_of("bos_token"),
        "eos_token_id": vocabulary and vocabulary.eos_id,
        "pad_token_id": vocabulary and vocabulary.id_of("pad_token"),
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


def _without_head_bias(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """The same logits with no bias on the head, for which transformers has no place.

    The last norm's values z sum to zero. With its weight and bias set to one it gives z + 1, whose mean is one. So a
    row of the head with mean zero reads only z, and a constant added to that row is added to its logit.
    """
    tensors = dict(tensors)
    head = tensors["lm_head.weight"].double()  # [vocabulary, width]
    width = head.shape[1]
    bias = tensors.pop("lm_head.bias") + head @ tensors.get("ln_f.bias", torch.zeros(width)).double()
    scaled = head * tensors["ln_f.weight"]
    tensors["lm_head.weight"] = (scaled - scaled.mean(1, keepdim=True) + bias[:, None] / width).float()
    tensors["ln_f.weight"] = torch.ones(width)
    tensors["ln_f.bias"] = torch.ones(width)
    return tensors
