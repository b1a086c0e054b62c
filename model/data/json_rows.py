"""The rows of a JSON file: JSON Lines, an array, or one object that holds the table."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from model.data.columns import TEXT, find_column
from model.data.inputs import Input, Row
from model.errors import UserError

LINES_SUFFIXES = (".jsonl", ".ndjson")
SUFFIXES = (".json", *LINES_SUFFIXES)

_CHUNK = 2**16  # characters
_SPACE = re.compile(r"[\s\ufeff]*")  # files that were joined end to end have byte-order marks between records
_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:|\s*\[\s*"([^"\\\n]|\\.)*"\s*[,\]]')  # {"a": or [{"a": or ["a",


class _NotJsonError(UserError):
    def __init__(self, place: str, cause: str) -> None:
        self.fault = f"is not JSON ({cause}): repair or remove that record."
        super().__init__(f"{place} {self.fault}")


def looks_like_json(sample: str) -> bool:
    return bool(_START.match(sample))


def read(source: Input, column: str | None) -> Iterator[Row]:
    """A record is an object, or a string, which is its `text`."""
    for line, value in _values(source, column):
        if isinstance(value, _NotJsonError):
            yield source.bad_row(line, value.fault)
        elif isinstance(value, str | dict):
            yield Row(source.name, line, {TEXT: value} if isinstance(value, str) else value)
        else:
            yield source.bad_row(line, 'has no text: write each record as {"text": "..."}.')


def _values(source: Input, column: str | None) -> Iterator[tuple[int, Any]]:
    with source.text() as text:
        scanner = _Scanner(text, source.name)
        if scanner.skip("["):
            while not scanner.skip("]"):
                yield scanner.value()
                if not (scanner.skip(",") or scanner.peek() == "]"):
                    raise scanner.error("the array has no comma or ] there")
            if scanner.peek():
                raise scanner.error("there is more after the array")
        elif scanner.peek():
            line, first = scanner.value_or_error() if source.suffix in LINES_SUFFIXES else scanner.value()
            is_alone = not scanner.peek() and source.suffix not in LINES_SUFFIXES
            for value in _records_within(first, column) if is_alone else [first]:
                yield line, value
            while scanner.peek():
                yield scanner.value_or_error()


def _records_within(value: Any, column: str | None) -> list[Any]:
    """The records of a file that is one object. It may be a record itself."""
    if not isinstance(value, dict) or isinstance(value.get(find_column(column or TEXT, value)), str):
        return [value]
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):  # pandas' orient="split"
        return [
            dict(zip(value["columns"], row, strict=False)) if isinstance(row, list) else row for row in value["data"]
        ]
    lists = [each for each in value.values() if isinstance(each, list) and each]
    tables = [each for each in lists if isinstance(each[0], dict)]
    if len(tables) == 1:  # {"version": 1, "data": [{"text": "a"}, {"text": "b"}]}
        return tables[0]
    if not tables and len(lists) == len(value) and len(set(map(len, lists))) == 1:  # {"text": ["a", "b"]}
        return [dict(zip(value, row, strict=True)) for row in zip(*lists, strict=True)]
    if value and all(isinstance(each, dict) for each in value.values()):
        keys = list(next(iter(value.values())))
        if all(key.isdecimal() for key in keys):  # pandas' default, {"text": {"0": "a", "1": "b"}}
            return [{name: cells.get(key) for name, cells in value.items()} for key in keys]
        return list(value.values())  # {"first": {"text": "a"}, "second": {"text": "b"}}
    return [value]


class _Scanner:
    """Takes JSON values from a stream one at a time, and counts its lines."""

    def __init__(self, text: IO[str], name: str) -> None:
        self._text = text
        self._name = name
        self._decoder = json.JSONDecoder()
        self._buffer = ""
        self._position = 0
        self._line = 1

    def peek(self) -> str:
        """The next character that is not white space, or none at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._position)
            assert space
            self._advance(space.end())
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._position += found
        return found

    def value(self) -> tuple[int, Any]:
        """The next value, and the line on which it begins."""
        self.peek()
        line = self._line
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                may_be_cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if not (may_be_cut_off and self._read_more()):
                    raise self.error(error.msg.removesuffix(" at").removesuffix(" starting")) from None
            except (ValueError, RecursionError):
                raise self.error("it is nested too deeply, or has too long a number") from None
            else:
                self._advance(end)
                return line, value

    def value_or_error(self) -> tuple[int, Any]:
        """After an error it goes on with the next line."""
        try:
            return self.value()
        except _NotJsonError as error:
            line = self._line
            while (end := self._buffer.find("\n", self._position)) < 0 and self._read_more():
                pass
            self._advance(len(self._buffer) if end < 0 else end)
            return line, error.with_traceback(None)

    def error(self, cause: str) -> UserError:
        return _NotJsonError(f"Line {self._line} of {self._name}", cause)

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """At least doubles what is left, so that a long value is not parsed many times over."""
        rest = self._buffer[self._position :]
        more = self._text.read(max(_CHUNK, len(rest)))
        self._buffer = rest + more
        self._position = 0
        return bool(more)
