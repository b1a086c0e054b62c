"""Finds the vocabulary of a hub name, a folder or a file."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from model import hub
from model.errors import UserError
from model.files import read_json, read_text
from model.tokenizers import characters, huggingface
from model.tokenizers.vocabulary import Vocabulary

_PAIRS = (("vocab.json", "merges.txt"), ("encoder.json", "vocab.bpe"))  # the second under OpenAI's names
_FORMS = (("tokenizer.json",), *_PAIRS, ("meta.pkl",), ("vocab.json",))  # the first that is whole is read


def read_vocabulary(name_or_path: str | Path) -> Vocabulary:
    """What `--tokenizer` takes. It needs no weights."""
    vocabulary = find_vocabulary(hub.locate(name_or_path))
    if vocabulary is None:
        raise UserError(
            f"{name_or_path} holds no tokenizer: it needs tokenizer.json, vocab.json with merges.txt, or meta.pkl."
        )
    return vocabulary


def find_vocabulary(place: str | Path) -> Vocabulary | None:
    """The vocabulary at a place that `hub.locate` gave, if there is one."""
    path = _fetch(place) if isinstance(place, str) else place
    if not path.is_dir():
        return _read_file(path)
    form = _form_in(path)
    return _read_file(path / form[0]) if form else None


def _form_among(names: Collection[str]) -> tuple[str, ...]:
    return next((form for form in _FORMS if all(name in names for name in form)), ())


def _form_in(folder: Path) -> tuple[str, ...]:
    return _form_among({name for form in _FORMS for name in form if (folder / name).exists()})


def _fetch(repository: str) -> Path:
    def is_complete(folder: Path) -> bool:
        return bool(_form_in(folder)) or hub.is_known_absent(repository, "tokenizer.json")

    def choose(names: list[str]) -> list[str]:
        # What marks the set as complete comes last. Asking for an absent tokenizer.json has the cache remember that.
        settings = [name for name in huggingface.SETTINGS_FILES if name in names]
        return [*settings, *reversed(_form_among(names) or ["tokenizer.json"])]

    return hub.snapshot(repository, is_complete, choose)


def _read_file(path: Path) -> Vocabulary:
    for pair in _PAIRS:
        vocab, merges = (path.with_name(name) for name in pair)
        if path == merges or (path == vocab and merges.exists()):
            return huggingface.read_pair(vocab, merges)
    table: Any
    if path.suffix.lower() in (".pkl", ".pickle"):
        table = characters.read_pickle(path)
    elif path.suffix.lower() == ".json":
        table = read_json(path, Any)
        if isinstance(table, dict) and isinstance(table.get("model"), dict):
            return huggingface.read_description(table, path)
    else:
        table = _characters_of(read_text(path), path)
    vocabulary = characters.from_table(table)
    if vocabulary is None:
        raise UserError(
            f"{path} is neither a tokenizer.json nor a table of distinct characters numbered from 0: "
            "if it is a BPE vocabulary, name it vocab.json and put its merges.txt beside it."
        )
    return vocabulary


def _characters_of(text: str, path: Path) -> str | list[str]:
    """A file without repeats lists the characters in id order. Any other is the text that they were collected from."""
    if text.startswith("#version"):
        raise UserError(f"{path} holds BPE merges: name it merges.txt and put its vocab.json beside it.")
    for listing in (text, text.removesuffix("\n")):
        if len(set(listing)) == len(listing):
            return listing
    if all(len(line) <= 1 for line in text.split("\n")):
        raise UserError(f"{path} has a character a line, which leaves the newline's id unclear: use a JSON list.")
    return sorted(set(text))
