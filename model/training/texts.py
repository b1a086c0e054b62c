"""The texts of a run. They are read once, into a file with no name, so a pipe works and their size does not matter."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Self

from model.data.documents import Document, stream_documents, stream_plain_text
from model.data.json_rows import LINES_SUFFIXES
from model.errors import UserError
from model.files import writing

_PART = 2**16  # characters


class Texts:
    """The documents of each input, which is a file or a folder. Empty documents are left out."""

    def __init__(self, paths: Sequence[Path], column: str | None, folder: Path, reads_tables: bool = True) -> None:
        """`folder` is on the disk that is to hold them. Without `reads_tables`, only JSON Lines files hold records."""
        self._lengths: list[array[int]] = []  # of each input's documents, in characters
        with writing(folder):
            self._file = TemporaryFile("w+", encoding="utf-8", newline="", dir=folder)  # noqa: SIM115 (see `close`)
            try:
                for path in paths:
                    is_plain = not reads_tables and path.suffix.lower() not in LINES_SUFFIXES
                    self._add(path, stream_plain_text(path) if is_plain else stream_documents(path, column))
                self._file.flush()
            except BaseException:
                self.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with suppress(OSError):  # on a full disk, what is still buffered cannot be written
            self._file.close()

    def _add(self, path: Path, documents: Iterator[Document]) -> None:
        lengths = (sum(map(self._file.write, document)) for document in documents)
        self._lengths.append(array("q", filter(None, lengths)))
        if not self._lengths[-1]:
            raise UserError(f"{path} holds no text: fill it or leave it out.")

    @property
    def document_count(self) -> int:
        return sum(map(len, self._lengths))

    def inputs(self) -> Iterator[Iterator[Document]]:
        """Each input's documents, to be read in order and to the end."""
        self._file.seek(0)
        return (map(self._next_document, lengths) for lengths in self._lengths)

    def digest(self) -> str:
        """Tells one run's text from another's, whatever the files are called. Saved runs hold it."""
        digest = hashlib.sha256()
        self._file.seek(0)
        for lengths in self._lengths:
            for length in lengths:
                digest.update(f"{len(lengths)} {length} ".encode())
                for part in self._next_document(length):
                    digest.update(part.encode())
        return digest.hexdigest()

    def _next_document(self, length: int) -> Iterator[str]:
        for start in range(0, length, _PART):
            yield self._file.read(min(_PART, length - start))
