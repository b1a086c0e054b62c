"""Opens what a command was given to read: a file, a folder of them or standard input, compressed or not."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple

from model.errors import UserError, first_sentence
from model.files import Folder, refuse_lfs_pointer

STANDARD_INPUT = Path("-")
PARQUET = b"PAR1"  # how such a file begins

_HEAD_BYTES = 2**18
_COMPRESSIONS: dict[bytes, Callable[[IO[bytes]], Any]] = {  # by a pattern of the first bytes
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_NOT_TEXT = {
    rb"PK\x03\x04": "is a zip archive, a workbook or a Word document: unpack it, or save it as CSV or plain text",
    rb"\xd0\xcf\x11\xe0": "is an Excel or Word file: save it as CSV or plain text",
    rb"%PDF-\d": "is a PDF: extract its text first",
    rb"\{\\rtf": "is rich text (RTF): save it as plain text",
    rb"\x28\xb5\x2f\xfd": "is compressed with Zstandard: unpack it, or pipe it in with `zstd -dc`",
    rb"ARROW1|\xff\xff\xff\xff": "is an Arrow file: save it as Parquet or JSON Lines",
    rb"(?s).{257}ustar[\0 ]": "is a tar archive: unpack it, and give the folder",
}
# In a folder: hidden files, what describes a data set, and what Windows, Office and macOS leave behind.
_NOT_DATA = re.compile(
    r"\..*|~\$.*|(readme|licen[cs]e)(\.\w+)?|dataset_(infos?|dict)\.json|thumbs\.db|desktop\.ini|__macosx|_success",
    re.IGNORECASE,
)


class Row(NamedTuple):
    """One record of a file, with all its columns."""

    file: str
    line: int  # where it begins, counted from 1; in a Parquet file, the row's number
    fields: dict[str, Any]
    fault: str | None = None  # from a tolerant input: why it could not be read, in words that follow `place`

    @property
    def place(self) -> str:
        """To begin a message with."""
        return f"Line {self.line} of {self.file}"


@dataclass(frozen=True)
class Input:
    name: str  # for messages
    suffix: str  # in lower case, without that of the compression
    head: bytes  # its first bytes, which `stream` gives too
    stream: IO[bytes]
    path: Path | None  # if the bytes are those of a file that can be opened again
    tolerant: bool = False  # a record that cannot be read stops nothing, and nor does a byte that is not UTF-8

    @cached_property
    def sample(self) -> str:
        """The start of its text, for recognising the format."""
        return io.TextIOWrapper(io.BytesIO(self.head), encoding="utf-8-sig", errors="ignore").read()

    @property
    def sample_is_whole(self) -> bool:
        return len(self.head) < _HEAD_BYTES

    def text(self) -> IO[str]:
        """Without a byte-order mark, and with plain newlines."""
        return io.TextIOWrapper(self.stream, "utf-8-sig", "surrogateescape" if self.tolerant else "strict")

    def bad_row(self, line: int, fault: str, fields: dict[str, Any] | None = None) -> Row:
        """Raises UserError, unless the input is tolerant."""
        row = Row(self.name, line, fields or {}, fault)
        if not self.tolerant:
            raise UserError(f"{row.place} {fault}")
        return row


def files_in(path: Path) -> list[Path]:
    """The path itself, or the files in a folder and all below it, in the order of their names."""
    if path == STANDARD_INPUT or not path.is_dir():
        return [path]
    names = [name for name in Folder(path).names() if not _NOT_DATA.fullmatch(name)]
    return [file for name in names for file in files_in(path / name)]


@contextmanager
def open_input(path: Path, tolerant: bool = False) -> Iterator[Input]:
    """A failure to read or decode it, anywhere in the block, is explained."""
    name = "standard input" if path == STANDARD_INPUT else str(path)
    with explaining(name), ExitStack() as stack:
        file = sys.stdin.buffer if path == STANDARD_INPUT else stack.enter_context(path.open("rb"))
        head = file.read(_HEAD_BYTES)
        decompress = next((opener for magic, opener in _COMPRESSIONS.items() if re.match(magic, head)), None)
        if decompress:
            file = stack.enter_context(decompress(io.BufferedReader(_Replay(head, file))))
            head = file.read(_HEAD_BYTES)
        _refuse_what_is_not_text(head, name)
        stream = stack.enter_context(io.BufferedReader(_Replay(head, file)))
        suffix = Path(re.sub(r"\.(gz|bz2|xz)$", "", path.name.lower())).suffix
        is_plain_file = not decompress and path != STANDARD_INPUT and path.is_file()
        yield Input(name, suffix, head, stream, path if is_plain_file else None, tolerant)


@contextmanager
def explaining(name: str) -> Iterator[None]:
    """Turns a failure to read, decompress or decode an input into a message."""
    try:
        yield
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end + 20]
        raise UserError(f"{name} is not UTF-8 text (near {near!r}): save it as UTF-8.") from error
    except (gzip.BadGzipFile, EOFError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{name} is truncated or damaged ({first_sentence(error)}): copy it again.") from error
    except OSError as error:
        cause = error.strerror or error
        raise UserError(f"{name} cannot be read ({cause}): check the path and its permissions.") from error


def _refuse_what_is_not_text(head: bytes, name: str) -> None:
    refuse_lfs_pointer(head, name)
    for magic, complaint in _NOT_TEXT.items():
        if re.match(magic, head):
            raise UserError(f"{name} {complaint}.")
    if b"\0" in head and not head.startswith(PARQUET):
        raise UserError(f"{name} holds NUL bytes, so it is UTF-16, damaged or not text: save it as UTF-8 without them.")


class _Replay(io.RawIOBase):
    """Bytes that were read from a stream, then the rest of it. A pipe cannot be rewound."""

    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self._head = io.BytesIO(head)
        self._rest = rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._head.read(len(buffer)) or self._rest.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
