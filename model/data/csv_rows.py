"""The rows of a CSV or TSV file as spreadsheets save it: any usual delimiter, with titles and empty rows."""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from model.data.columns import TEXT, find_column
from model.data.inputs import Input, Row
from model.errors import UserError

SUFFIXES = (".csv", ".tsv", ".tab")

_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"  # for a file of one column, in which nothing had to be quoted
_MOST_TITLE_ROWS = 10
_LONGEST_CELL = 2**27  # characters. It bounds what a quote that is never closed can swallow.
_DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?\n')  # a first line that Excel understands
_NAME = re.compile(r"[^\W\d][\w/()#:-]*([ .][\w/()#-]+){0,3}|")  # "review", "Review text", "Unnamed: 0", or none

log = logging.getLogger("gpt2")


class _Dialect(NamedTuple):
    delimiter: str
    quoted: bool = True  # a TSV that a program wrote often has quotes that are only text
    padded: bool = False  # a space follows each delimiter


class _Cells(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(1 for cell in self.cells if cell.strip())


def looks_like_table(sample: str) -> bool:
    """Whether its first line is a header with a `text` column."""
    cells = [cell.strip('" ') for cell in re.split(f"[{_DELIMITERS}]", sample.partition("\n")[0])]
    return TEXT in cells and all(map(_NAME.fullmatch, cells))


def read(source: Input, column: str | None) -> Iterator[Row]:
    if not source.sample.strip():
        return
    dialect, header_line = _find_header(source, column)
    with source.text() as text:
        titles = [line for line in islice(text, header_line - 1) if re.search(r"\w", line)]
        if titles and not _DECLARED_DELIMITER.match(titles[-1]):
            log.warning("Skipping what is above the header on line %d of %s.", header_line, source.name)
        rows = _rows(text, dialect, source.name, header_line)
        header = next(rows).cells
        names = _names(header, column, source.name)
        if column is None and len(names) == 1 and find_column(TEXT, names) is None:
            log.warning(
                "The first row of %s, %r, is taken as the column's name and not as a text.", source.name, names[0]
            )
        for line, cells in rows:
            if len(names) > 1 and [cell.lstrip("\ufeff") for cell in cells] == header:
                continue  # the header comes again where files were joined end to end
            row = Row(source.name, line, dict.fromkeys(names, "") | dict(zip(names, cells, strict=False)))
            if any(cell.strip() for cell in cells[len(names) :]):
                advice = f"put quotes around a text that contains {dialect.delimiter!r}."
                row = source.bad_row(line, f"has more cells than the header's {len(names)}: {advice}", row.fields)
            yield row


def _names(header: list[str], column: str | None, file: str) -> list[str]:
    """A name for each column up to the last that has one. An empty or repeated name becomes "column 3"."""
    names = [cell.strip() for cell in header]
    while not names[-1]:
        names.pop()
    if (wanted := find_column(column or TEXT, names)) and names.count(wanted) > 1:
        raise UserError(f"{file} has several columns called {wanted!r}: rename all but one.")
    return [name if name and name not in names[:index] else f"column {index + 1}" for index, name in enumerate(names)]


def _rows(lines: Iterable[str], dialect: _Dialect, name: str, first_line: int = 1) -> Iterator[_Cells]:
    """The rows that are not empty."""
    reader = csv.reader(
        lines,
        delimiter=dialect.delimiter,
        quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
        skipinitialspace=dialect.padded,
        strict=True,
    )
    line = first_line
    try:
        while (cells := _next_cells(reader)) is not None:
            if any(cell.strip() for cell in cells):
                yield _Cells(line, cells)
            line = first_line + reader.line_num
    except csv.Error as error:
        raise UserError(
            f"Line {line} of {name} has a quote that is not closed where its cell ends ({error}): "
            "put quotes around the whole cell, and double those inside it."
        ) from None


def _next_cells(reader: Iterator[list[str]]) -> list[str] | None:
    """The csv module has one limit on a cell's size for the whole process, so it is raised only for this row."""
    previous = csv.field_size_limit(_LONGEST_CELL)
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(previous)


def _sample_rows(source: Input, dialect: _Dialect) -> tuple[list[_Cells], bool]:
    """The first rows, and whether their quotes are in order."""
    lines = io.StringIO(source.sample)
    first_line = 1
    if _DECLARED_DELIMITER.match(source.sample):
        lines.readline()
        first_line = 2
    rows: list[_Cells] = []
    try:
        for row in _rows(lines, dialect, source.name, first_line):
            rows.append(row)  # one by one, so that those before an error are kept
    except UserError:
        return rows, not source.sample_is_whole and not lines.read(1)  # the sample may end inside a cell
    return rows, True


def _find_header(source: Input, column: str | None) -> tuple[_Dialect, int]:
    """The dialect and the header's line, by trying each delimiter. A header with the wanted column settles it."""
    declared = _DECLARED_DELIMITER.match(source.sample)
    samples = {}
    for delimiter in declared[1] if declared else _DELIMITERS:
        dialect = _Dialect(delimiter)
        rows, is_in_order = _sample_rows(source, dialect)
        if delimiter == "\t" and not is_in_order:
            dialect = _Dialect(delimiter, quoted=False)
            rows, _ = _sample_rows(source, dialect)
        if rows and _usual_width(rows) > 1:
            samples[dialect] = rows
    ranked = sorted(samples, key=lambda dialect: -_regularity(samples[dialect]))
    tables = [(dialect, _full_rows(samples[dialect])) for dialect in ranked]
    one_column = (_Dialect(_NO_DELIMITER), _sample_rows(source, _Dialect(_NO_DELIMITER))[0])

    for dialect, rows in (*tables, one_column):
        for row in rows[:_MOST_TITLE_ROWS]:
            if find_column(column or TEXT, row.cells) is not None:
                return _with_padding(dialect, row), row.line
            if len(row.cells) > 1 and _is_header(row):
                break  # what follows is data, whatever is in it
    for dialect, rows in (*tables, one_column):
        if rows and _is_header(rows[0]) and (column or _stands_out(rows)):
            return _with_padding(dialect, rows[0]), rows[0].line
    raise UserError(
        f"{source.name} does not seem to begin with a row of column names: add one, with `text` above the texts, "
        "or if it has one, give the name as `column`."
    )


def _usual_width(rows: list[_Cells]) -> int:
    """Of the commonest widths, the largest."""
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width))


def _regularity(rows: list[_Cells]) -> float:
    """The share of the rows that have the usual width."""
    width = _usual_width(rows)
    return sum(len(row.cells) == width for row in rows) / len(rows)


def _full_rows(rows: list[_Cells]) -> list[_Cells]:
    """From the first row on that is as full as a header must be. Titles fill a cell or two."""
    filled = sorted(row.filled for row in rows)[len(rows) // 2]
    for index, row in enumerate(rows[:_MOST_TITLE_ROWS]):
        unnamed_index = not row.cells[0].strip()  # as pandas writes it
        if len(row.cells) > 1 and row.filled + unnamed_index >= min(filled, 3):
            return rows[index:]
    return []


def _is_header(row: _Cells) -> bool:
    return all(_NAME.fullmatch(cell.strip(' "').replace(": ", " ")) for cell in row.cells)


def _stands_out(rows: list[_Cells]) -> bool:
    """Whether the first row differs from most of the rest, which could not be a header or are far longer."""
    header, *rest = rows
    longest = 2 * sum(map(len, header.cells))
    alike = [row for row in rest if _is_header(row) and sum(map(len, row.cells)) <= longest]
    return 2 * len(alike) <= len(rest)


def _with_padding(dialect: _Dialect, header: _Cells) -> _Dialect:
    later_names = [cell for cell in header.cells[1:] if cell]
    return dialect._replace(padded=bool(later_names) and all(name.startswith(" ") for name in later_names))
