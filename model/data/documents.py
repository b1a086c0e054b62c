"""Reads the texts that a model is trained or scored on. Importing this does not import torch."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from model.errors import UserError
from model.files import read_text
from model.tokenizers.tokenizer import Tokenizer

Tokens = NDArray[np.int32]


def read_documents(path: Path) -> list[str]:
    """A text file is one document. A .jsonl or .ndjson file has one a line: a string, or an object with `text`."""
    text = read_text(path)
    if "\0" in text:
        raise UserError(f"{path} holds NUL bytes, so it is UTF-16 or not text at all: save it as UTF-8.")
    if path.suffix.lower() not in (".jsonl", ".ndjson"):
        return [text]
    return [_document(path, number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def _document(path: Path, number: int, line: str) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise UserError(f"Line {number} of {path} is not JSON ({cause}): each line must be one whole record.") from None
    text = record.get("text") if isinstance(record, dict) else record
    if not isinstance(text, str):
        raise UserError(f'Line {number} of {path} has no text: write each line as {{"text": "..."}}.')
    return text


def tokenize_documents(documents: Iterable[str], tokenizer: Tokenizer) -> Tokens:
    return join_tokens((np.array(tokenizer.encode(document), np.int32) for document in documents), tokenizer)


def join_tokens(documents: Iterable[Tokens], tokenizer: Tokenizer) -> Tokens:
    """One array, with the end-of-text token between documents; a line break if the vocabulary has no such token."""
    parts: list[Tokens] = []
    for document in filter(len, documents):
        if parts:
            parts.append(np.array(tokenizer.encode("\n") if tokenizer.eos_id is None else [tokenizer.eos_id], np.int32))
        parts.append(document)
    return np.concatenate(parts) if parts else np.empty(0, np.int32)
