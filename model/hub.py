"""Tells hub names from paths, and fetches files from the Hugging Face hub. What is cached costs no network."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from model.errors import UserError, first_sentence
from model.files import Folder
from model.networks.config import SIZES

REPOSITORIES = {name: f"openai-community/{name}" for name in SIZES} | {"distilgpt2": "distilbert/distilgpt2"}
CHECKPOINT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar", ".msgpack", ".npz")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)+")  # owner/name, or owner/name/path/in/it

log = logging.getLogger("gpt2")


class Place(NamedTuple):
    """What the user named: a folder, or one file in it."""

    folder: Folder
    file: str | None = None

    def __str__(self) -> str:
        return str(self.folder if self.file is None else self.folder.child(self.file))


class Repository(Folder):
    """One commit of a hub repository, or a folder in it. A file is downloaded when it is first asked for."""

    def __init__(self, name: str, snapshot: Path, listing: list[str], inner: str = "") -> None:
        super().__init__(snapshot / inner)
        self.name = name
        self.inner = PurePosixPath(inner)
        self._snapshot = snapshot  # named after the commit
        self._listing = listing

    def __str__(self) -> str:
        return str(self.name / self.inner)

    def names(self) -> list[str]:
        paths = [PurePosixPath(path) for path in self._listing]
        return sorted({path.relative_to(self.inner).parts[0] for path in paths if self.inner in path.parents})

    def has(self, name: str) -> bool:
        return name in self.names()

    def is_folder(self, name: str) -> bool:
        return bool(self.child(name).names())

    def file(self, name: str) -> Path:
        if not (self.path / name).exists():
            from huggingface_hub import hf_hub_download

            log.info("Downloading %s.", self.child(name))  # without a terminal there is no progress bar
            with _explained(self.name, str(self.child(name))):
                hf_hub_download(self.name, str(self.inner / name), revision=self._snapshot.name)
        return self.path / name

    def child(self, name: str) -> "Repository":
        return Repository(self.name, self._snapshot, self._listing, str(self.inner / name))

    def parent(self) -> "Repository":
        return Repository(self.name, self._snapshot, self._listing, str(self.inner.parent))


def locate(name_or_path: str | Path) -> str | Path:
    """A path that exists, or else a full name on the hub."""
    if not isinstance(name_or_path, str | os.PathLike):
        raise UserError(f"A model or tokenizer is given by its name or path, not as a {type(name_or_path).__name__}.")
    name = os.fspath(name_or_path)
    path = Path(name).expanduser()
    if name and os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        return path
    if name in REPOSITORIES:
        return REPOSITORIES[name]
    if isinstance(name_or_path, str) and _HUB_NAME.fullmatch(name):
        owner, repository, *_ = path.parts
        names_a_file = repository.endswith((*CHECKPOINT_SUFFIXES, ".json", ".pkl", ".txt"))
        if not (os.path.isdir(owner) or names_a_file):  # noqa: PTH112 (as above)
            return name
    raise UserError(
        f"There is no file, folder or model called {name!r}: "
        f"give a path, a hub name (owner/name) or one of {', '.join(REPOSITORIES)}."
    )


def open_place(name_or_path: str | Path, revision: str | None = None) -> Place:
    """`revision` is a branch, tag or commit of a hub repository."""
    located = locate(name_or_path)
    if revision is not None and not (isinstance(revision, str) and revision):
        raise UserError(f"`revision` must be the name of a branch, tag or commit, not {revision!r}.")
    if isinstance(located, Path):
        if revision is not None:
            raise UserError(f"{located} is on this machine, and only hub models have revisions: leave out `revision`.")
        return Place(Folder(located)) if located.is_dir() else Place(Folder(located.parent), located.name)

    owner, name, *inner = located.split("/")
    folder = _open_repository(f"{owner}/{name}", revision)
    for part in inner:
        if not folder.has(part):
            raise UserError(f"{folder} on the Hugging Face hub has no {part!r}: check the name.")
        if not folder.is_folder(part):
            return Place(folder, part)
        folder = folder.child(part)
    return Place(folder)


def _open_repository(name: str, revision: str | None) -> Repository:
    """The commit that is in the cache, else the hub's. Only the list of its files tells what the cache lacks."""
    from huggingface_hub import get_cached_repo_tree, snapshot_download
    from huggingface_hub.errors import CachedRepoTreeNotFoundError, LocalEntryNotFoundError
    from huggingface_hub.utils.tqdm import tqdm

    class NoProgressBar(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

    def listed(snapshot: Path) -> Repository:
        return Repository(name, snapshot, [file.path for file in get_cached_repo_tree(name, revision=snapshot.name)])

    def download_listing(revision: str | None) -> Path:
        """A snapshot keeps the listing in the cache. It needs a file, and every repository has one of these."""
        wanted = ["config.json", ".gitattributes"]
        with _explained(name, name):
            return Path(snapshot_download(name, revision=revision, allow_patterns=wanted, tqdm_class=NoProgressBar))

    with _explained(name, name):
        try:
            cached = Path(snapshot_download(name, revision=revision, allow_patterns=[], local_files_only=True))
        except LocalEntryNotFoundError:
            return listed(download_listing(revision))
    with suppress(CachedRepoTreeNotFoundError):
        return listed(cached)
    with suppress(CachedRepoTreeNotFoundError, UserError):  # another tool filled the cache, perhaps only in part
        return listed(download_listing(cached.name))
    present = sorted(path.relative_to(cached).as_posix() for path in cached.rglob("*") if path.is_file())
    log.warning(
        "The hub cannot be reached to check that the cached files of %s are all there (%s). If its tokenizer's or "
        "generation settings are missing, so are its end tokens and chat template: start once with the network.",
        name,
        ", ".join(present),
    )
    return Repository(name, cached, present)


@contextmanager
def _explained(repository: str, wanted: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except UserError:
        raise
    except errors.GatedRepoError as error:
        raise UserError(f"{repository} is gated: accept its terms on the hub, then set HF_TOKEN.") from error
    except errors.RevisionNotFoundError as error:
        raise UserError(f"{repository} has no such branch, tag or commit: check `revision`.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UserError(
            f"There is no folder or hub model called {repository!r}: check the name, or set HF_TOKEN if it is private."
        ) from error
    except Exception as error:  # the HTTP client, the transfer library and the disk share no narrower class
        cause = first_sentence(error.__cause__ if isinstance(error.__cause__, Exception) else error)
        raise UserError(
            f"{wanted} is not in the cache and could not be downloaded ({cause}): "
            "check the name, the network and the free disk space, or give a local folder."
        ) from error
