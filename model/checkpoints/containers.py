"""Tells the kinds of checkpoint file apart by their first bytes, and reads the tensors and settings in them."""

import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from safetensors import safe_open

from model.checkpoints import llmc, other_formats, pickles
from model.checkpoints.contents import Contents
from model.errors import UserError, first_sentence
from model.files import refuse_lfs_pointer


def read(path: Path) -> Contents:
    try:
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}): check that it is there and readable.") from error
    reader = _reader_for(head, path)
    try:
        return Contents.of_tree(str(path), reader(path))
    except UserError:
        raise
    except Exception as error:  # each format's library has its own ways to fail on a damaged file
        raise UserError(
            f"{path} is truncated or damaged ({first_sentence(error)}): copy or download it again."
        ) from error


def _reader_for(head: bytes, path: Path) -> Callable[[Path], object]:
    if not head:
        raise UserError(f"{path} is empty: copy or download it again.")
    refuse_lfs_pointer(head, path)
    other_formats.refuse_by_contents(head, str(path))
    if head.startswith(b"PK\x03\x04"):
        return _read_zip
    if head.startswith(llmc.MAGIC):
        return llmc.read
    if head[5:9] == b"\0\0\0{":  # the end of the header's length, and its start
        return _read_safetensors
    if pickles.LEGACY_MAGIC in head:
        return pickles.read
    other_formats.refuse_by_name(path.name, str(path))  # these begin with no mark of their own
    if head[0] == 0x80:
        raise UserError(f"{path} is a plain pickle, which is not safe to load: save the weights with torch.save.")
    if 0x80 < head[0] <= 0x8F or head[0] in (0xDE, 0xDF):  # a msgpack map
        return _read_msgpack
    raise UserError(f"{path} is not a checkpoint: give a torch.save, safetensors, npz, Flax msgpack or llm.c file.")


def _read_zip(path: Path) -> object:
    with zipfile.ZipFile(path) as archive:
        names = archive.namelist()
    if any(name.endswith("/constants.pkl") for name in names):
        raise UserError(f"{path} is a TorchScript program: save the model's state_dict() with torch.save instead.")
    if any(name.endswith("data.pkl") for name in names):
        return pickles.read(path)
    if all(name.endswith(".npy") for name in names):
        return _read_npz(path)
    raise UserError(f"{path} is an archive, not a checkpoint: unpack it and give the checkpoint inside.")


def _read_safetensors(path: Path) -> object:
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
        metadata = file.metadata() or {}
    settings = {}
    for name, text in metadata.items():
        if text in tensors:  # `save_model` keeps one of two tied tensors, and notes which
            tensors.setdefault(name, tensors[text])
        with suppress(msgspec.DecodeError):  # metadata is text, so numbers and configs are stored as JSON
            settings[name] = msgspec.json.decode(text)
    return settings | tensors


def _read_npz(path: Path) -> object:
    def convert(array: np.ndarray) -> object:
        if array.ndim == 0 or array.dtype.kind in "SU":
            return array.tolist()
        if array.dtype.kind == "V":  # numpy has no name for JAX's bfloat16
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    with np.load(path, allow_pickle=False) as arrays:
        try:
            return {name: convert(array) for name, array in arrays.items()}
        except ValueError as error:
            raise UserError(f"{path} holds pickled objects or is damaged: save one plain array a name.") from error


def _read_msgpack(path: Path) -> object:
    def array(code: int, payload: memoryview) -> Any:
        """Flax's extension types: 1 is an array and 3 a scalar, both [shape, dtype name, row-major bytes]."""
        if code not in (1, 3):
            return None
        shape, dtype, data = msgspec.msgpack.decode(payload, type=tuple[list[int], str, bytearray])
        if not data:
            return None
        tensor = torch.frombuffer(data, dtype=getattr(torch, dtype)).reshape(shape)
        return tensor if shape else tensor.item()

    return msgspec.msgpack.decode(path.read_bytes(), ext_hook=array)
