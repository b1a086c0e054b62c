"""Chooses the files of a folder or hub repository that hold the model, and reads them as one."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from model import hub
from model.checkpoints import adapters, containers, other_formats
from model.checkpoints.contents import Contents
from model.errors import UserError
from model.files import Folder

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
_STANDARD = (
    WEIGHTS,
    f"{WEIGHTS}.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "flax_model.msgpack",
)
_ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
_SETTINGS = (CONFIG, "hparams.json")  # the second is OpenAI's
# What training scripts leave beside the weights, under the same suffixes.
_NOT_WEIGHTS = re.compile(
    r"(optimizer|scheduler|scaler|rng_state(_\d+)?|training_args|model_args|train|val|test)\.|.*tokenizer|\."
)
_TRAINER_STEP = re.compile(r"checkpoint-(\d+)")  # a folder that transformers' Trainer writes into its run's folder

log = logging.getLogger("gpt2")


@dataclass(frozen=True)
class CheckpointFiles:
    contents: Contents
    tokenizer_folders: list[Folder]  # where its tokenizer may be, the nearest first
    settings_folders: list[Folder]  # and its generation_config.json
    may_share_folder: bool = False  # it is one file, and those beside it may be another model's


def read(place: hub.Place, as_base: bool = False) -> CheckpointFiles:
    """The tensors and settings of a checkpoint, with an adapter merged into its base model."""
    folder, entry = place
    if entry is None:
        folder = _latest_step(folder)
        entry = _only_entry(folder)
    origin = str(folder if place.file is None else place)
    folders = [folder, folder.parent()] if _TRAINER_STEP.fullmatch(folder.path.absolute().name) else [folder]

    if entry in _ADAPTERS:
        if as_base:
            raise UserError(f"{origin} is an adapter, so it cannot be the base of one: merge it with PEFT first.")
        config = adapters.read_config(folder)
        base = read(adapters.locate_base(config, folder), as_base=True)
        merged = adapters.merge(base.contents, containers.read(folder.file(entry)), config, origin)
        return CheckpointFiles(merged, folders + base.tokenizer_folders, folders + base.settings_folders)

    config = next((folder.json(name) for name in _SETTINGS if folder.has(name)), {})
    is_lone_file = place.file is not None and entry not in _STANDARD
    if not is_lone_file:
        _check_architecture(config, origin)  # before its weights are downloaded
    parts = [containers.read(folder.file(name)) for name in _files_of(folder, entry)]
    tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
    settings = {name: value for part in parts for name, value in part.settings.items()}
    config_is_foreign = is_lone_file and _describes_another_model(config, tensors)
    if config_is_foreign:
        log.warning("The %s beside %s describes another model, so it is not used.", CONFIG, origin)
        config = {}
    _check_architecture(config, origin)
    contents = Contents(origin, tensors, Contents.of_tree(origin, config).settings | settings)
    return CheckpointFiles(contents, folders, [] if config_is_foreign else folders, may_share_folder=is_lone_file)


def _check_architecture(config: dict[str, Any], origin: str) -> None:
    from_transformers = "transformers_version" in config or "architectures" in config
    if from_transformers and config.get("model_type", "gpt2") != "gpt2":
        raise UserError(f"{origin} is a {config['model_type']} model: only GPT-2's architecture can be loaded.")


def _describes_another_model(config: dict[str, Any], tensors: dict[str, Tensor]) -> bool:
    """Whether its width is not that of the file's embeddings."""
    width = config.get("n_embd", config.get("hidden_size"))
    tables = [tensor for name, tensor in tensors.items() if re.search("wte|emb", name) and tensor.ndim > 1]
    return width is not None and all(table.shape[-1] != width for table in tables)


def _entries(folder: Folder) -> list[str]:
    """The files that a model can be read from: the one that transformers would take, else every checkpoint."""
    names = folder.names()
    usual = [name for name in (*_STANDARD, *_ADAPTERS) if name in names]
    others = [name for name in names if name.endswith(hub.CHECKPOINT_SUFFIXES) and not _NOT_WEIGHTS.match(name)]
    return usual[:1] or [name for name in others if not folder.is_folder(name)]


def _latest_step(folder: Folder) -> Folder:
    """A Trainer's run folder that has no model of its own stands for its latest checkpoint."""
    if _entries(folder):
        return folder
    steps = {int(match[1]): match[0] for name in folder.names() if (match := _TRAINER_STEP.fullmatch(name))}
    for _, name in sorted(steps.items(), reverse=True):
        if folder.is_folder(name) and _entries(folder.child(name)):
            log.info("Opening %s, the latest checkpoint in %s.", name, folder)
            return folder.child(name)
    return folder


def _only_entry(folder: Folder) -> str:
    entries = _entries(folder)
    if len(entries) > 1:
        raise UserError(
            f"{folder} holds several checkpoints ({', '.join(entries[:5])}): "
            f"name one, as in {folder.child(entries[0])}."
        )
    if entries:
        if entries[0] in _STANDARD and (adapter := next(filter(folder.has, _ADAPTERS), None)):
            message = "%s holds a whole model, so its adapter is taken to be merged in. If it is not, open %s."
            log.warning(message, folder, folder.child(adapter))
        return entries[0]
    for name in folder.names():
        other_formats.refuse_by_name(name, str(folder))
    raise UserError(f"{folder} holds no {WEIGHTS} or other checkpoint: give the checkpoint file's own path.")


def _files_of(folder: Folder, entry: str) -> list[str]:
    """The entry itself, or the shards if it is their index."""
    if not entry.endswith(".index.json"):
        return [entry]
    shards = folder.json(entry).get("weight_map")
    if not isinstance(shards, dict):
        raise UserError(f"{folder.child(entry)} has no weight_map to list the shards: save or download it again.")
    return sorted({Path(str(name)).name for name in shards.values()})
