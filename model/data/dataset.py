"""Windows of tokens, each with the tokens that follow, as a PyTorch dataset and data loader."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from model.data.documents import tokenize_documents
from model.errors import UserError
from model.tokenizers.tokenizer import Tokenizer

Pair = tuple[Tensor, Tensor]  # inputs, and targets: the same tokens one place on


class WindowDataset(Dataset[Pair]):
    """Cuts windows from one array as they are asked for, so a small stride costs no memory.

    The last window is moved back to end on the last token. A text that is too short gives one shorter window.
    """

    def __init__(self, tokens: ArrayLike, length: int, stride: int | None = None) -> None:
        self.tokens = np.asarray(tokens)
        if length < 1 or (stride is not None and stride < 1):
            raise UserError("A window's length and stride must be 1 or more.")
        if self.tokens.ndim != 1 or len(self.tokens) < 2:
            raise UserError("It takes a flat sequence of at least two tokens to make a window: give more text.")
        self.length, self.stride = min(length, len(self.tokens) - 1), stride or length
        self._last_start = len(self.tokens) - 1 - self.length
        self._starts = range(0, self._last_start + self.stride, self.stride)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> Pair:
        start = min(self._starts[index], self._last_start)
        window = torch.from_numpy(self.tokens[start : start + self.length + 1].astype(np.int64))
        return window[:-1], window[1:]


def data_loader(
    documents: str | Iterable[str],
    tokenizer: Tokenizer,
    *,
    length: int = 256,
    stride: int | None = None,
    batch_size: int = 8,
    shuffle: bool = True,
    drop_last: bool = False,
    seed: int | None = None,
) -> DataLoader[Pair]:
    """Batches [B, length] over the documents, joined with the end-of-text token. The only batch is never dropped."""
    if batch_size < 1:
        raise UserError("batch_size must be 1 or more.")
    tokens = tokenize_documents([documents] if isinstance(documents, str) else documents, tokenizer)
    windows = WindowDataset(tokens, length, stride)
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    drop_last = drop_last and len(windows) >= batch_size
    return DataLoader(windows, batch_size, shuffle, drop_last=drop_last, generator=generator)
