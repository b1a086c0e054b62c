"""Tells hub names from paths, and fetches files from the Hugging Face hub. What is cached costs no network."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import constants

from model.errors import UserError, first_sentence
from model.networks.config import SIZES

REPOSITORIES = {name: f"openai-community/{name}" for name in SIZES} | {"distilgpt2": "distilbert/distilgpt2"}
CHECKPOINT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".tar", ".msgpack", ".npz")


def locate(name_or_path: str | Path) -> str | Path:
    """A path that exists, or else a repository's full name."""
    name, path = str(name_or_path), Path(name_or_path).expanduser()
    if name and path.exists():
        return path
    if name in REPOSITORIES:
        return REPOSITORIES[name]
    mistyped_path = path.parent.is_dir() or path.suffix in (*CHECKPOINT_SUFFIXES, ".json", ".pkl", ".txt")
    if isinstance(name_or_path, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not mistyped_path:
        return name
    raise UserError(
        f"There is no file, folder or model called {name!r}: "
        f"give a path, a hub name (owner/name) or one of {', '.join(REPOSITORIES)}."
    )


def snapshot(repository: str, is_complete: Callable[[Path], bool], choose: Callable[[list[str]], list[str]]) -> Path:
    """The repository's folder in the cache. Unless it `is_complete`, the files that `choose` picks are downloaded."""
    folder = _cached(repository, "snapshots")
    if folder and is_complete(folder):
        return folder
    from huggingface_hub import list_repo_files

    with _explained(repository):
        names = choose(list_repo_files(repository))
        _download(repository, names)
    folder = _cached(repository, "snapshots")
    if folder is None:
        raise UserError(f"{repository} on the Hugging Face hub holds no model or tokenizer: check the name.")
    return folder


def is_known_absent(repository: str, name: str) -> bool:
    """Whether an earlier download found that the repository has no such file."""
    marks = _cached(repository, ".no_exist")
    return marks is not None and (marks / name).exists()


def _cached(repository: str, part: str) -> Path | None:
    """Follows the cache's documented layout: the library's own look-up would import its whole HTTP client."""
    root = Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
    main = root / "refs" / "main"
    folder = root / part / main.read_text().strip() if main.is_file() else None
    return folder if folder and folder.is_dir() else None


def _download(repository: str, names: Sequence[str]) -> None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    logging.getLogger("gpt2").info("Downloading from %s.", repository)  # without a terminal there is no progress bar
    for name in names:
        with suppress(RemoteEntryNotFoundError):  # the cache notes the absence
            hf_hub_download(repository, name)  # shows a progress bar


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError

    try:
        yield
    except UserError:
        raise
    except GatedRepoError as error:
        raise UserError(f"{repository} is gated: accept its terms on the hub, then set HF_TOKEN.") from error
    except (RepositoryNotFoundError, HFValidationError) as error:
        raise UserError(
            f"There is no folder or hub model called {repository!r}: check the name, or set HF_TOKEN if it is private."
        ) from error
    except Exception as error:  # the HTTP client, the transfer library and the disk share no narrower class
        raise UserError(
            f"{repository} is not in the cache and could not be downloaded ({first_sentence(error)}): "
            "check the name, the network and the free disk space, or give a local folder."
        ) from error
