"""The text of a run: read, split, and cut into batches."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from model.data.dataset import Pair, WindowDataset
from model.data.documents import join_tokens, read_documents, tokenize_documents
from model.errors import UserError
from model.tokenizers.tokenizer import Tokenizer
from model.training.recipe import Recipe

Files = Sequence[Sequence[str]]  # each file's documents


def read_files(paths: Iterable[Path]) -> Files:
    files = []
    for path in paths:
        files.append([document for document in read_documents(path) if document])
        if not files[-1]:
            raise UserError(f"{path} holds no text: fill it or leave it out.")
    return files


def digest_of(files: Files) -> str:
    """Tells one run's text from another's, whatever the files are called. Saved runs hold it."""
    digest = hashlib.sha256()
    for documents in files:
        for document in documents:
            digest.update(f"{len(documents)} {len(document)} {document}".encode(errors="surrogatepass"))
    return digest.hexdigest()


class Corpus:
    """The end of each file is held out. The two parts are separate arrays, so no window reaches across."""

    def __init__(self, files: Files, tokenizer: Tokenizer, recipe: Recipe) -> None:
        self.recipe = recipe
        whole = [tokenize_documents(documents, tokenizer) for documents in files]
        parts = [np.split(tokens, [len(tokens) - int(len(tokens) * recipe.validation)]) for tokens in whole]
        self.training, self.validation = (join_tokens(side, tokenizer) for side in zip(*parts, strict=True))
        if recipe.validation and min(len(self.training), len(self.validation)) < 2:
            count = sum(map(len, whole))
            raise UserError(f"{count} tokens are too few to hold some out: give more text, or --validation 0.")
        self._windows = WindowDataset(self.training, recipe.context, stride=1)

    def training_batch(self, random: np.random.Generator) -> Pair:
        return _batch(self._windows, random.integers(len(self._windows), size=self.recipe.batch_size).tolist())

    def validation_batches(self) -> Iterator[Pair]:
        """Adjoining windows: all of them, or always the same ones, evenly spread."""
        windows, size = WindowDataset(self.validation, self.recipe.context), self.recipe.batch_size
        count = min(len(windows), self.recipe.validation_batches * size)
        chosen = [index * len(windows) // count for index in range(count)]
        for first in range(0, count, size):
            yield _batch(windows, chosen[first : first + size])


def _batch(windows: WindowDataset, indices: list[int]) -> Pair:
    inputs, targets = zip(*(windows[index] for index in indices), strict=True)
    return torch.stack(inputs), torch.stack(targets)
