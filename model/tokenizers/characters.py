"""Character vocabularies, in the forms that training scripts leave them."""

import io
import pickle
from pathlib import Path
from typing import NoReturn

from model.errors import UserError
from model.files import read_bytes
from model.tokenizers.vocabulary import Vocabulary

TABLE_NAMES = ("itos", "stoi", "chars")


def from_table(table: object) -> Vocabulary | None:
    """Reads characters in id order, or a map either way between them and ids, bare or under a usual name."""
    if isinstance(table, dict):
        for name in TABLE_NAMES:
            if name in table:
                return from_table(table[name])
        pairs = [(value, key) if isinstance(value, int) else (key, value) for key, value in table.items()]
        by_id = {str(index): character for index, character in pairs}  # JSON turns integer keys into strings
        table = [by_id.get(str(index)) for index in range(len(pairs))]
    if not isinstance(table, str | list | tuple) or not all(map(_is_character, table)):
        return None
    return Vocabulary.of_characters(table) if 0 < len(table) == len(set(table)) else None


def from_text(text: str, path: Path) -> str | list[str]:
    """A file without repeats lists the characters in id order. Any other is the text that they were collected from."""
    if text.startswith("#version"):
        raise UserError(f"{path} holds BPE merges: name it merges.txt and put its vocab.json beside it.")
    for listing in (text, text.removesuffix("\n")):
        if len(set(listing)) == len(listing):
            return listing
    lines = text.rstrip("\n").split("\n")
    if all(len(line) <= 1 for line in lines):
        raise UserError(f"{path} has a character a line, which leaves the newline's id unclear: use a JSON list.")
    if "vocab" in path.name.lower() and len(set(lines)) == len(lines):
        raise UserError(
            f"{path} has a token a line but no [UNK], so it does not say how text is split into them: "
            "give the tokenizer.json that goes with it."
        )
    return sorted(set(text))


def _is_character(value: object) -> bool:
    return isinstance(value, str) and len(value) == 1 and not "\ud800" <= value <= "\udfff"


class _DataUnpickler(pickle.Unpickler):
    """Builds dicts, lists, strings and numbers. With no way to name a function, a pickle can call none."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def read_pickle(path: Path) -> object:
    """The contents of nanoGPT's meta.pkl."""
    data = read_bytes(path)
    try:
        return _DataUnpickler(io.BytesIO(data)).load()
    except Exception as error:  # a damaged pickle can raise almost anything
        raise UserError(f"{path} is not a pickle of plain data ({error}): save the characters as JSON.") from error
