"""Reads the texts that a model is trained or scored on, and joins their tokens."""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from model.data.inputs import Input, Row, explaining, files_in, open_input
from model.data.records import table_of, with_texts
from model.tokenizers.tokenizer import Tokenizer

Tokens = NDArray[np.int32]
Document = Iterable[str]  # a text in parts, so that it need not fit in memory

_PART = 2**16  # characters


def stream_documents(path: Path, column: str | None = None) -> Iterator[Document]:
    """A plain text file is one document, and so is each record of any other. Read each before taking the next."""
    for file in files_in(path):
        with open_input(file) as source:
            yield from documents_of(source, table_of(source, column), column)


def documents_of(source: Input, rows: Iterator[Row] | None, column: str | None) -> Iterator[Document]:
    """`rows` are those of the source, or None if it is plain text."""
    if rows is None:
        yield _parts_of(source)
    else:
        yield from ([record.text] for record in with_texts(rows, column))


def stream_plain_text(path: Path) -> Iterator[Document]:
    """A file as one document, whatever it holds."""
    with open_input(path) as source:
        yield _parts_of(source)


def _parts_of(source: Input) -> Iterator[str]:
    with explaining(source.name), source.text() as text:  # the caller reads it, outside the block of `open_input`
        while part := text.read(_PART):
            yield part


def read_documents(path: Path, column: str | None = None) -> Iterator[str]:
    """Each document whole."""
    return map("".join, stream_documents(path, column))


def separator_of(tokenizer: Tokenizer) -> list[int]:
    """What goes between documents: the end-of-text token, else BERT's [SEP], else a line break."""
    for index in (tokenizer.eos_id, tokenizer.vocabulary.id_of("sep_token")):
        if index is not None:
            return [index]
    return tokenizer.encode("\n")


def stream_tokens(documents: Iterable[str | Document], tokenizer: Tokenizer) -> Iterator[list[int]]:
    """The documents' tokens, with the separator between them and the tokenizer's start tokens before each."""
    get_separator = cache(lambda: separator_of(tokenizer))  # a vocabulary for one document may lack a line break
    is_first = True
    for document in documents:
        parts = filter(None, tokenizer.encode_stream([document] if isinstance(document, str) else document))
        for number, ids in enumerate(parts):
            if number == 0:
                separator = [] if is_first else get_separator()
                yield separator if separator == tokenizer.start_ids else separator + tokenizer.start_ids
                is_first = False
            yield ids


def tokenize_documents(documents: Iterable[str | Document], tokenizer: Tokenizer) -> Tokens:
    return np.fromiter(chain.from_iterable(stream_tokens(documents, tokenizer)), np.int32)
