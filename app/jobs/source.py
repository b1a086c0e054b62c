"""A job's input. It is read twice: first to count and fingerprint the records, and then to work on them."""

import hashlib
import pickle
import re
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryFile, gettempdir
from typing import IO, Any, NamedTuple

from model.data.columns import TEXT, choose_column, find_column
from model.data.inputs import PARQUET, STANDARD_INPUT, Input, Row, files_in, open_input
from model.data.json_rows import looks_like_json
from model.data.records import PLAIN_SUFFIXES, SAMPLE_ROWS, lines_of, table_of
from model.errors import UserError
from model.files import writing

MOST_COLUMNS = 16_384  # as many as a spreadsheet has
_UNDECODED = re.compile("[\udc80-\udcff]")  # what a byte that is not UTF-8 was read as


class Record(NamedTuple):
    fields: dict[str, Any]
    column: str  # the one to work on. A bad record may lack it
    place: str  # to begin a message with. It is the same however the path was spelled
    fault: str | None  # why it could not be read, as the rest of a sentence
    has_nulls: bool  # as JSON has. In a table, an empty cell stands for one

    def value(self, column: str, may_be_null: bool = False) -> Any:
        """Raises UserError for a bad record."""
        if self.fault:
            raise UserError(f"{self.place} {self.fault}")
        name = column if column in self.fields else find_column(column, self.fields)
        value = None if name is None else self.fields[name]
        is_null = value is None or (value == "" and not self.has_nulls)
        if name is None or (is_null and not may_be_null):
            raise UserError(f"{self.place} has no {column!r}.")
        if isinstance(value, str) and _UNDECODED.search(value):
            raise UserError(f"{self.place} is not UTF-8 text: save it as UTF-8.")
        return value


class RecordSource:
    """`usual_column` is taken if there is one and no `column` is given. It also names the lines of plain text."""

    def __init__(self, path: Path, column: str | None, usual_column: str, cleanup: ExitStack) -> None:
        self.path = path
        self.count = 0
        self.columns: dict[str, None] = {}  # of all the records, in order. It stops growing past MOST_COLUMNS
        self._column = column
        self._usual_column = usual_column
        self._chosen: dict[Path, str] = {}  # each file's column
        self._files = files_in(path)
        self._copy: IO[bytes] | None = None  # of the records of a pipe, which can be read only once
        digest = hashlib.sha256()
        with writing(Path(gettempdir())):
            if not all(file != STANDARD_INPUT and file.is_file() for file in self._files):
                self._copy = cleanup.enter_context(TemporaryFile())  # noqa: SIM115 (`cleanup` closes it)
            for record in self._read():
                self.count += 1
                if len(self.columns) <= MOST_COLUMNS:
                    self.columns |= dict.fromkeys(record.fields)
                digest.update(repr(record).encode())
                if self._copy:
                    pickle.dump(record, self._copy)
            if self._copy:
                self._copy.seek(0)
        self.digest = digest.hexdigest()

    @property
    def text_columns(self) -> set[str]:
        """Those that are worked on. The files of a folder may each have their own."""
        return set(self._chosen.values())

    def records(self) -> Iterator[Record]:
        """Call it once."""
        copy = self._copy
        return (pickle.load(copy) for _ in range(self.count)) if copy else islice(self._read(), self.count)

    def _read(self) -> Iterator[Record]:
        for file in self._files:
            within = "" if file == self.path else f" of {file.relative_to(self.path)}"
            with open_input(file, tolerant=True) as source:
                rows = self._rows_of(source)
                sample = list(islice(rows, SAMPLE_ROWS))
                if file not in self._chosen:
                    self._chosen[file] = self._choose_column([row for row in sample if row.fields])
                has_nulls = source.head.startswith(PARQUET) or looks_like_json(source.sample)
                for row in chain(sample, rows):
                    yield Record(row.fields, self._chosen[file], f"Line {row.line}{within}", row.fault, has_nulls)

    def _rows_of(self, source: Input) -> Iterator[Row]:
        column = self._column
        first_line = re.split(r'[,;\t|"]', source.sample.lstrip().partition("\n")[0])
        if column is None and self._usual_column != TEXT and source.suffix not in PLAIN_SUFFIXES:
            column = find_column(self._usual_column, first_line)
        return table_of(source, column) or lines_of(source, self._usual_column)

    def _choose_column(self, rows: list[Row]) -> str:
        if not rows:
            return self._column or self._usual_column
        if self._column is None:
            with suppress(UserError):
                return choose_column(rows, self._usual_column)
        return choose_column(rows, self._column)
