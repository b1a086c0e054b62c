"""Decides which column of a file holds the text."""

import logging
import re
from collections.abc import Iterable, Sequence
from statistics import fmean

from model.data.inputs import Row
from model.errors import UserError

TEXT = "text"  # the column that is taken without asking

_PROSE_WORDS = 3  # values with this many words, on average, are not names or labels
_WORD = re.compile(r"[^\W\d_]{2}")  # two letters together, which a number or an ISO date does not have
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]{2}")  # about a word of Thai, Japanese or Chinese


def find_column(wanted: str, names: Iterable[str]) -> str | None:
    """The name that is `wanted`, or differs from it only in case and surrounding space."""
    alike = [name for name in names if name.strip().casefold() == wanted.strip().casefold()]
    return wanted if wanted in alike else next(iter(alike), None)


def choose_column(rows: Sequence[Row], column: str | None) -> str:
    """`column` if it is given, else `text`, else the only one that holds text. `rows` are a file's first."""
    names = list(dict.fromkeys(name for row in rows for name in row.fields))
    file = rows[0].file
    if (found := find_column(TEXT if column is None else column, names)) is not None:
        return found
    if column is not None:
        raise UserError(f"{file} has no column {column!r}: give one of {listed(names)} as `column`.")

    strings = {
        name: [value for row in rows if isinstance(value := row.fields.get(name), str) and value] for name in names
    }
    candidates = [name for name, values in strings.items() if any(map(_WORD.search, values))]
    if not candidates:
        raise UserError(f"{file} has no column of text among {listed(names)}: give the one to read as `column`.")
    prose = [name for name in candidates if fmean(map(_count_words, strings[name])) >= _PROSE_WORDS]
    if len(candidates) == 1 and (prose or not _may_be_a_label(strings[candidates[0]], rows)):
        return candidates[0]
    if len(prose) != 1:
        raise UserError(f"{file} has no column called text: give one of {listed(prose or candidates)} as `column`.")
    message = "Reading the column %r of %s, the only one with sentences in it."
    logging.getLogger("gpt2").warning(message, prose[0], file)
    return prose[0]


def _may_be_a_label(values: list[str], rows: Sequence[Row]) -> bool:
    """Whether short values repeat as classes do, or stand beside a list or object that may hold the real text."""
    has_nested_values = any(isinstance(value, list | dict) for row in rows for value in row.fields.values())
    return has_nested_values or (len(rows[0].fields) > 1 and 2 * len(set(values)) <= len(values))


def listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:12]) + (", ..." if len(names) > 12 else "")


def _count_words(text: str) -> int:
    return sum(1 for word in text.split() if _WORD.search(word)) + len(_UNSPACED.findall(text))
