"""Streams the records of a file, a folder or standard input, with their columns and line numbers."""

import logging
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from model.data import csv_rows, json_rows, parquet_rows
from model.data.columns import TEXT, choose_column, find_column
from model.data.inputs import PARQUET, Input, Row, files_in, open_input
from model.errors import UserError

__all__ = ["Record", "Row", "read_records", "read_rows"]

PLAIN_SUFFIXES = (".txt", ".text", ".md")
SAMPLE_ROWS = 100  # the column is chosen by these


class Record(NamedTuple):
    text: str  # empty for an empty cell or a null
    column: str  # the one in `row.fields` that the text came from
    row: Row


def read_rows(path: Path, column: str | None = None) -> Iterator[Row]:
    """Every row, whether or not it has a text. Each line of plain text that is not blank is a row with a `text`.

    `column` is one that the rows are expected to have, which helps to find the header of a table.
    """
    for file in files_in(path):
        with open_input(file) as source:
            yield from table_of(source, column) or lines_of(source)


def read_records(path: Path, column: str | None = None) -> Iterator[Record]:
    """Every row with its text, which is in `column`, else in `text`, else in the only column that holds text."""
    for file in files_in(path):
        with open_input(file) as source:
            yield from with_texts(table_of(source, column) or lines_of(source), column)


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


def with_texts(rows: Iterator[Row], column: str | None) -> Iterator[Record]:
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
        try:
            (text or "").encode()
        except UnicodeEncodeError:
            raise UserError(
                f"{row.place} has half of a surrogate pair, as from an emoji cut in two: remove it."
            ) from None
        yield Record(text or "", name, row)


def lines_of(source: Input, column: str = TEXT) -> Iterator[Row]:
    with source.text() as text:
        for number, line in enumerate(text, 1):
            if line.strip():
                yield Row(source.name, number, {column: line.removesuffix("\n")})
