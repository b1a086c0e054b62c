"""Merges a LoRA adapter, as PEFT saves it, into the weights of its base model."""

import math
import re
from typing import Any

import torch
from torch import Tensor

from model import hub
from model.checkpoints.contents import Contents
from model.checkpoints.layouts import HuggingFace, recognise, without_wrappers
from model.errors import UserError
from model.files import Folder

CONFIG = "adapter_config.json"

# Options under which the adapter is more than a change to each weight, or was trained on a changed base model.
_UNMERGEABLE = ("layer_replication", "alora_invocation_tokens", "use_qalora", "target_parameters", "arrow_config")
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
# Matches "h.0.attn.c_attn.lora_A.weight" and "wte.lora_embedding_A"
_LORA_A = re.compile(r"(?P<module>.+)\.(?P<kind>lora|lora_embedding)_A(?P<suffix>\.weight|)")
# Saved beside "wte.weight" when the embeddings were resized: "wte.original_module.weight"
_COPY = re.compile(r"\.(original_module|modules_to_save)\.")
_WTE = "wte.weight"
_HEAD = "lm_head.weight"


def read_config(folder: Folder) -> dict[str, Any]:
    if not folder.has(CONFIG):
        raise UserError(f"{folder} holds an adapter without its {CONFIG}: copy that file there too.")
    config = folder.json(CONFIG)
    causes = [name for name in _UNMERGEABLE if config.get(name)]
    if config.get("peft_type") != "LORA":
        causes.append(f"the method {config.get('peft_type')}")
    if str(config.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
        causes.append(f"the initialisation {config['init_lora_weights']}")
    if causes:
        raise UserError(
            f"The adapter in {folder} uses {causes[0]}, and only plain LoRA is merged here: "
            "where PEFT can, merge it with merge_and_unload() and save that."
        )
    return config


def locate_base(config: dict[str, Any], folder: Folder) -> hub.Place:
    name = config.get("base_model_name_or_path")
    advice = f"set base_model_name_or_path in {folder.child(CONFIG)} to its hub name or path"
    if not (isinstance(name, str) and name):
        raise UserError(f"The adapter in {folder} does not name its base model: {advice}.")
    try:
        return hub.open_place(name, config.get("revision"))
    except UserError as error:
        raise UserError(f"The adapter's base model cannot be opened, so {advice}. {error}") from error


def merge(base: Contents, adapter: Contents, config: dict[str, Any], origin: str) -> Contents:
    """The base model's contents with the adapter's changes. Tensors that are not LoRA's replace the base's."""
    layout = recognise(base)
    if not isinstance(layout, HuggingFace):
        raise UserError(f"The base model of {origin} is not in Hugging Face's layout: export it, and name the export.")
    weights = dict(layout.tensors)
    if _WTE in weights:
        weights.setdefault(_HEAD, weights[_WTE])  # a change to one of a tied pair leaves the other as it was
    saved = {_bare_name(name): tensor.float() for name, tensor in adapter.tensors.items() if not _COPY.search(name)}
    weights |= {name: tensor for name, tensor in saved.items() if ".lora_" not in name}

    unused = {name: tensor for name, tensor in saved.items() if ".lora_" in name}
    for match in filter(None, map(_LORA_A.fullmatch, saved)):
        try:
            _merge_module(match, weights, unused, config)
        except (KeyError, RuntimeError, TypeError) as error:  # a missing tensor, or shapes that do not match
            raise UserError(
                f"The adapter in {origin} does not fit {match['module']} of {base.origin}: "
                f"check base_model_name_or_path in its {CONFIG}."
            ) from error
    # Whatever is left unused is reported as a stray tensor. The embeddings may have been resized for added tokens.
    settings = {name: value for name, value in layout.settings.items() if name != "vocab_size"}
    return Contents(origin, weights | unused, settings)


def _bare_name(name: str) -> str:
    """For example, base_model.model.transformer.wte.base_layer.weight gives wte.weight."""
    return without_wrappers(name.removeprefix("base_model.model.")).replace(".base_layer.", ".")


def _merge_module(
    match: re.Match[str], weights: dict[str, Tensor], unused: dict[str, Tensor], config: dict[str, Any]
) -> None:
    """Changes one module in `weights`, and takes the tensors that did it out of `unused`."""
    module = match["module"]
    down = unused.pop(match[0])  # [rank, in]
    up = unused.pop(f"{module}.{match['kind']}_B{match['suffix']}")  # [out, rank]
    rank = len(down)
    scale = _alpha_of(module, config) / (math.sqrt(rank) if config.get("use_rslora") else rank)

    name = f"{module}.weight"
    is_transposed = name != _HEAD  # the blocks' matrices and the embeddings are stored [in, out]
    weight = weights[name].float().T if is_transposed else weights[name].float()  # [out, in]
    weight = torch.addmm(weight, up, down, alpha=scale)
    for key in (f"{module}.lora_magnitude_vector", f"{module}.lora_magnitude_vector.weight"):
        if key in unused:  # DoRA learns each row's length apart from its direction
            weight = weight * (unused.pop(key) / weight.norm(dim=1))[:, None]
    weights[name] = weight.T if is_transposed else weight
    if (bias := unused.pop(f"{module}.lora_B.bias", None)) is not None:
        weights[f"{module}.bias"] = weights.get(f"{module}.bias", 0) + scale * bias


def _alpha_of(module: str, config: dict[str, Any]) -> float:
    """`alpha_pattern` gives some modules, by the ends of their names, an alpha of their own."""
    full_name = module if module == "lm_head" else f"transformer.{module}"
    for pattern, alpha in (config.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", full_name):
            return float(alpha)
    return float(config["lora_alpha"])
