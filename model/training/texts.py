"""The texts of a run. They are read once, into a file with no name, so a pipe works and their size does not matter."""

import hashlib
import logging
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Self

import msgspec

from model.data.documents import Document, stream_documents, stream_plain_text
from model.data.examples import Example, stream_examples
from model.data.json_rows import LINES_SUFFIXES
from model.errors import UserError
from model.files import writing

_PART = 2**16  # characters


class TrainingTexts:
    """The documents of each input, which is a file or a folder. Empty documents are left out.

    If it `has_examples`, each document is an example in JSON, and those with no response are left out.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        column: str | None,
        folder: Path,
        reads_tables: bool = True,
        reads_examples: bool = True,
    ) -> None:
        """`folder` is on the disk that is to hold them. Without `reads_tables`, only JSON Lines files hold records."""
        self._paths = paths
        self._file_of_examples: str | None = None
        self._file_of_text: str | None = None
        self._lengths: list[array[int]] = []  # of each input's documents, in characters
        with writing(folder):
            self._file = TemporaryFile("w+", encoding="utf-8", newline="", dir=folder)  # noqa: SIM115 (see `close`)
            try:
                for path in paths:
                    if not reads_tables and path.suffix.lower() not in LINES_SUFFIXES:
                        self._add(path, stream_plain_text(path))
                    elif reads_examples and column is None:
                        self._add(path, self._documents_or_examples(path))
                    else:
                        self._add(path, stream_documents(path, column))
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

    def _documents_or_examples(self, path: Path) -> Iterator[Document]:
        examples = 0
        unanswered = 0
        for file, item in stream_examples(path):
            if isinstance(item, Example):
                self._file_of_examples = file
                examples += 1
                unanswered += not item.responses
                if item.responses:
                    yield [msgspec.json.encode(item).decode()]
            else:
                self._file_of_text = file
                yield item
            if self._file_of_examples and self._file_of_text:
                raise UserError(
                    f"{self._file_of_examples} holds prompts with responses, and {self._file_of_text} holds other "
                    "text: train on the text first, and then on the examples with --model."
                )
        if examples and unanswered == examples:
            raise UserError(
                f"No record of {path} has a response: fill them in, or give a --column to train on as text."
            )
        if unanswered:
            message = "Records of %s left out because they have no response: %d of %d."
            logging.getLogger("gpt2").warning(message, path, unanswered, examples)

    @property
    def has_examples(self) -> bool:
        return self._file_of_examples is not None

    @property
    def document_count(self) -> int:
        return sum(map(len, self._lengths))

    def inputs(self) -> Iterator[Iterator[Document]]:
        """Each input's documents, to be read in order and to the end."""
        self._file.seek(0)
        return (map(self._next_document, lengths) for lengths in self._lengths)

    def examples(self) -> Iterator[tuple[Path, int, Iterator[Example]]]:
        """Each input, with the number of its examples and the examples, to be read in order and to the end."""
        for path, lengths, documents in zip(self._paths, self._lengths, self.inputs(), strict=True):
            yield path, len(lengths), (msgspec.json.decode("".join(parts), type=Example) for parts in documents)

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


@contextmanager
def naming_example(example: Example, path: Path) -> Iterator[None]:
    """Makes an error say which example it is about."""
    try:
        yield
    except UserError as error:
        response = example.messages[example.responses[0]]["content"]
        raise UserError(f"In {path}, at the example with the response {response[:60]!r}: {error}") from None
