"""Listing folders, reading small text files, and writing files whole or not at all."""

import io
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from model.errors import UserError

LFS_POINTER = b"version https://git-lfs"  # how the stub begins that Git leaves in place of a large file
_STAGE = ".staged."  # how the name of a staging folder begins


class Folder:
    """A folder on this machine. `hub.Repository` is one whose files are downloaded as they are asked for."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def names(self) -> list[str]:
        """The files and folders in it, sorted."""
        try:
            return sorted(path.name for path in self.path.iterdir())
        except OSError as error:
            raise UserError(f"{self.path} cannot be listed ({error.strerror}): check its permissions.") from error

    def has(self, name: str) -> bool:
        return os.path.lexists(self.path / name)

    def is_folder(self, name: str) -> bool:
        return (self.path / name).is_dir()

    def file(self, name: str) -> Path:
        return self.path / name

    def child(self, name: str) -> "Folder":
        return Folder(self.path / name)

    def parent(self) -> "Folder":
        return Folder(self.path.absolute().parent)

    def json(self, name: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if there is no such file."""
        return dict(read_json(self.file(name))) if self.has(name) else {}


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpt2-server"


def refuse_lfs_pointer(head: bytes, path: Path | str) -> None:
    if head.startswith(LFS_POINTER):
        raise UserError(f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` in its repository.")


def read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}): check the path and its permissions.") from error
    refuse_lfs_pointer(data, path)
    return data


def read_text(path: Path) -> str:
    """UTF-8 text, without a byte-order mark and with plain newlines."""
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path)), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text (at byte {error.start}): save it as UTF-8.") from error


def read_json(path: Path, expected: Any = dict) -> Any:
    """Read by Python's own `json`, which writes NaN and Infinity into configs where stricter readers refuse them."""
    try:
        return msgspec.convert(json.loads(read_text(path)), expected)
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise UserError(f"{path} is not the JSON that was expected ({error}): repair or replace it.") from error


def json_bytes(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Explains a failure to write to `path`."""
    try:
        yield
    except OSError as error:
        final = Path(*(part for part in path.parts if not part.startswith(_STAGE)))
        raise UserError(
            f"{final} cannot be written ({error.strerror or error}): make room, or choose another place."
        ) from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a temporary path to write to, which takes the place of `path` once it is complete and on disk."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.touch()
            mode = partial.stat().st_mode
            yield partial
            partial.chmod(mode)  # safetensors makes its files private, whatever the umask
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A hidden folder inside `folder`, in which files can be completed before any of them replaces an older one."""
    stage = folder / f"{_STAGE}{os.getpid()}.partial"
    with writing(folder):
        stage.mkdir(parents=True, exist_ok=True)
        try:
            yield stage
        finally:
            shutil.rmtree(stage)


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data)


def write_json(path: Path, value: object) -> None:
    write_bytes(path, json_bytes(value))
