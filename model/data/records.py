"""Turns an open input into rows, whatever its format, and finds the text in each."""

import logging
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from model.data import csv_rows, json_rows, parquet_rows
from model.data.columns import TEXT, choose_column, find_column
from model.data.inputs import PARQUET, Input, Row
from model.errors import HALF_A_CHARACTER, UserError, has_half_a_character

PLAIN_SUFFIXES = (".txt", ".text", ".md")
SAMPLE_ROWS = 100  # the column is chosen by these


class TextRecord(NamedTuple):
    text: str  # empty for an empty cell or a null
    row: Row


def table_of(source: Input, column: str | None) -> Iterator[Row] | None:
    """The rows of a file, or None if it is plain text. Where its name does not tell, its first lines do."""
    if source.head.startswith(PARQUET):
        return parquet_rows.read(source)
    if source.suffix == ".parquet":
        raise UserError(f"{source.name} is not a Parquet file, whatever its name: copy or download it again.")
    if source.suffix in json_rows.SUFFIXES:
        return json_rows.read(source, column)
    if source.suffix in csv_rows.SUFFIXES:
        return csv_rows.read(source, column)

    is_json = json_rows.looks_like_json(source.sample)
    is_table = is_json or csv_rows.looks_like_table(source.sample)
    if column is None and is_table and source.suffix in PLAIN_SUFFIXES:
        message = "%s is read as plain text, because of its name. To read it as records, give their `column`."
        logging.getLogger("gpt2").warning(message, source.name)
        return None
    if is_json:
        return json_rows.read(source, column)
    return csv_rows.read(source, column) if is_table or column is not None else None


def with_texts(rows: Iterator[Row], column: str | None) -> Iterator[TextRecord]:
    sample = list(islice(rows, SAMPLE_ROWS))
    if not sample:
        return
    chosen = choose_column(sample, column)
    for row in chain(sample, rows):
        name = chosen if chosen in row.fields else find_column(chosen, row.fields)
        if name is None:
            raise UserError(f"{row.place} has no {chosen!r}: give every record one, or choose another `column`.")
        text = row.fields[name]
        if not isinstance(text, str | None):
            raise UserError(f"{row.place} has {text!r:.40} in {name!r}, which is not text: choose another `column`.")
        if text and has_half_a_character(text):
            raise UserError(f"{row.place} {HALF_A_CHARACTER}.")
        yield TextRecord(text or "", row)


def lines_of(source: Input, column: str = TEXT) -> Iterator[Row]:
    with source.text() as text:
        for number, line in enumerate(text, 1):
            if line.strip():
                yield Row(source.name, number, {column: line.removesuffix("\n")})
