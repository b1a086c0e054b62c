"""Finds the vocabulary of a hub name, a folder or a file."""

import re
from pathlib import Path
from typing import Any

from model import hub
from model.errors import UserError
from model.files import Folder, read_json, read_text
from model.tokenizers import characters, huggingface
from model.tokenizers.huggingface import DEFINITION, SENTENCEPIECE, SETTINGS, WORDPIECE
from model.tokenizers.vocabulary import Vocabulary

_PAIRS = (("vocab.json", "merges.txt"), ("encoder.json", "vocab.bpe"))  # the second under OpenAI's names
# A folder stands for the first of these that it has. Each is either read or an error, never passed over.
_MAIN_FILES = (
    DEFINITION,
    "merges.txt",
    "vocab.bpe",
    *SENTENCEPIECE,
    "meta.pkl",
    WORDPIECE,
    "vocab.json",
    "encoder.json",
)
_DEFINITION_KEY = re.compile(r'"model"\s*:\s*\{')  # in a tokenizer.json, under any name
_UNKNOWN_TOKEN = re.compile(r"^\[UNK\][ \t]*$", re.MULTILINE)  # in a WordPiece vocabulary


def read_vocabulary(name_or_path: str | Path, revision: str | None = None) -> Vocabulary:
    """What `tokenizer` takes. It needs no weights."""
    folder, file = hub.open_place(name_or_path, revision)
    vocabulary = find_vocabulary(folder) if file is None else _read_file(folder, file)
    if vocabulary is None:
        raise UserError(
            f"{name_or_path} holds no tokenizer: it needs tokenizer.json, vocab.json with merges.txt, vocab.txt, "
            "a SentencePiece model or meta.pkl."
        )
    return vocabulary


def find_vocabulary(folder: Folder) -> Vocabulary | None:
    """None only if the folder has no tokenizer files at all."""
    if name := next(filter(folder.has, _MAIN_FILES), None):
        return _read_file(folder, name)
    if name := next(filter(folder.has, (SETTINGS, "added_tokens.json")), None):
        raise UserError(
            f"{folder} has a {name} but not the tokens that go with it: copy the tokenizer's other files there, "
            "or give it as `tokenizer`."
        )
    return None


def _read_file(folder: Folder, name: str) -> Vocabulary:
    for vocab, merges in _PAIRS:
        if name == merges or (name == vocab and folder.has(merges)):
            return _read_pair(folder, vocab, merges)
    path = folder.file(name)
    suffix = path.suffix.lower()
    if suffix == ".model":
        return huggingface.read(folder, {SENTENCEPIECE[0]: name})
    if suffix in (".pkl", ".pickle"):
        return _of_table(characters.read_pickle(path), path)
    text = read_text(path)
    if suffix == ".json":
        if _DEFINITION_KEY.search(text):
            return huggingface.read(folder, {DEFINITION: name})
        return _of_table(read_json(path, Any), path)
    if _UNKNOWN_TOKEN.search(text) or (name == WORDPIECE and folder.json(SETTINGS).get("tokenizer_class")):
        return huggingface.read(folder, {WORDPIECE: name})
    return _of_table(characters.from_text(text, path), path)


def _read_pair(folder: Folder, vocab: str, merges: str) -> Vocabulary:
    lines = read_text(folder.file(merges)).split("\n")
    if not any(line.strip() and not line.startswith("#version") for line in lines):
        raise UserError(f"{folder.child(merges)} holds no merges: copy or download it again.")
    return huggingface.read(folder, {"vocab.json": vocab, "merges.txt": merges})


def _of_table(table: object, path: Path) -> Vocabulary:
    vocabulary = characters.from_table(table)
    if vocabulary is None:
        raise UserError(
            f"{path} is neither a tokenizer.json nor a table of distinct characters numbered from 0: "
            "if it is a BPE vocabulary, name it vocab.json and put its merges.txt beside it."
        )
    return vocabulary
