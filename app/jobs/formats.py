"""A record and its result as JSON Lines, as rows of a CSV file, or as a table in the terminal."""

import csv
import io
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from app.jobs.job import Fields, Job
from app.jobs.source import MOST_COLUMNS, Record, RecordSource
from model.errors import UserError

ERROR = "error"
RECORD = "record"  # its number, from 1, in a table that leaves the text out
JSON_SUFFIXES = (".jsonl", ".ndjson")
DELIMITERS = {".csv": ",", ".tsv": "\t"}
PAGE_ROWS = 200  # of a table in the terminal, whose columns are as wide as those rows need

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?")
_ENCODER = msgspec.json.Encoder(enc_hook=str)


def check_name(out: Path) -> None:
    if out.suffix.lower() not in (*JSON_SUFFIXES, *DELIMITERS):
        raise UserError(f"The name of {out} does not say what to write: end `out` in .jsonl, .csv or .tsv.")


def _to_json(value: Any) -> bytes:
    try:
        return _ENCODER.encode(value)
    except UnicodeEncodeError:  # half of a surrogate pair, which can be written only as an escape
        return json.dumps(msgspec.to_builtins(value, enc_hook=str), separators=(",", ":")).encode()


def _renamed(names: Collection[str], taken: Collection[str]) -> dict[str, str]:
    """For each of the input's columns, its name in the output. One that the results need gets `input_` before it."""
    renamed = {}
    for name in names:
        new = name
        while new in taken or (new != name and new in names):
            new = f"input_{new}"
        renamed[name] = new
    return renamed


class Format(ABC):
    header = b""

    @abstractmethod
    def encode(self, number: int, record: Record, outcome: Any) -> bytes:
        """`outcome` is the job's, or a UserError."""

    def ending(self) -> bytes:
        return b""


class JsonLines(Format):
    def __init__(self, job: Job[Any]) -> None:
        self.job = job
        self.taken = {*job.result_fields, ERROR}

    def encode(self, number: int, record: Record, outcome: Any) -> bytes:
        fields = record.fields
        if not self.taken.isdisjoint(fields):
            fields = {new: fields[name] for name, new in _renamed(fields, self.taken).items()}
        result = {ERROR: str(outcome)} if isinstance(outcome, UserError) else self.job.fields(outcome)
        return _to_json(fields | result) + b"\n"


class _Tabular(Format):
    def __init__(self, job: Job[Any], source: RecordSource) -> None:
        if len(source.columns) > MOST_COLUMNS:
            raise UserError(f"The records have over {MOST_COLUMNS} different fields: end `out` in .jsonl.")
        self.job = job
        left_out = job.columns_left_out(source)
        self.results = [*([RECORD] if left_out else []), *job.table_columns(), ERROR]
        self.kept = _renamed([name for name in source.columns if name not in left_out], self.results)
        self.names = [*self.kept.values(), *self.results]

    def rows(self, number: int, record: Record, outcome: Any) -> Iterable[list[Any]]:
        kept = [record.fields.get(name) for name in self.kept]
        results: list[Fields] = (
            [{ERROR: str(outcome)}] if isinstance(outcome, UserError) else self.job.table_rows(outcome)
        )
        for result in results:
            result[RECORD] = number + 1
            yield kept + [result.get(name) for name in self.results]


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    return _to_json(value).decode() if isinstance(value, list | dict | bytes) else str(value)


class Csv(_Tabular):
    def __init__(self, job: Job[Any], source: RecordSource, delimiter: str) -> None:
        super().__init__(job, source)
        self.delimiter = delimiter
        self.header = self._lines([self.names])

    def encode(self, number: int, record: Record, outcome: Any) -> bytes:
        return self._lines(self.rows(number, record, outcome))

    def _lines(self, rows: Iterable[list[Any]]) -> bytes:
        text = io.StringIO()
        csv.writer(text, delimiter=self.delimiter).writerows(map(self._cell, row) for row in rows)
        return text.getvalue().encode(errors="backslashreplace")

    @staticmethod
    def _cell(value: Any) -> str:
        """A spreadsheet shows a cell that begins with a quote as text, and does not run it."""
        text = _as_text(value)
        return "'" + text if text.startswith(_FORMULA_STARTS) and not _NUMBER.fullmatch(text) else text


class Terminal(_Tabular):
    def __init__(self, job: Job[Any], source: RecordSource) -> None:
        super().__init__(job, source)
        self.console = Console()
        self.page: list[list[Any]] = []

    def encode(self, number: int, record: Record, outcome: Any) -> bytes:
        self.page += self.rows(number, record, outcome)
        return self.ending() if len(self.page) >= PAGE_ROWS else b""

    def ending(self) -> bytes:
        if not self.page:
            return b""
        has_errors = any(row[-1] for row in self.page)
        shown = len(self.names) if has_errors else len(self.names) - 1
        table = Table(box=None, pad_edge=False)
        for index, name in enumerate(self.names[:shown]):
            is_numeric = all(isinstance(row[index], int | float | None) for row in self.page)
            table.add_column(self._cell(name), justify="right" if is_numeric else "left", no_wrap=is_numeric)
        for row in self.page:
            table.add_row(*map(self._cell, row[:shown]))
        self.page = []
        with self.console.capture() as capture:
            self.console.print(table)
        return capture.get().encode(self.console.encoding, "backslashreplace")

    @staticmethod
    def _cell(value: Any) -> Text:
        """Neither markup nor a control character in a text does anything to the terminal."""
        text = f"{value:.3f}" if isinstance(value, float) else _as_text(value)
        text = text if len(text) <= 200 else text[:197] + "..."
        return Text("".join(each if each.isprintable() else repr(each)[1:-1] for each in text))


def choose_format(out: Path | None, job: Job[Any], source: RecordSource, to_terminal: bool) -> Format:
    if out is not None and (delimiter := DELIMITERS.get(out.suffix.lower())):
        return Csv(job, source, delimiter)
    return Terminal(job, source) if to_terminal else JsonLines(job)
