"""Windows of tokens, each with the tokens that follow, as a PyTorch dataset and data loader."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from model.data.documents import tokenize_documents
from model.errors import UserError, checked_call, first_sentence
from model.tokenizers.tokenizer import Tokenizer
from model.validation import Positive, Seed, checked

InputsAndTargets = tuple[Tensor, Tensor]  # the targets are the inputs one token on


class WindowDataset(Dataset[InputsAndTargets]):
    """Cuts windows from one array as they are asked for, so a small stride costs no memory.

    The last window is moved back to end on the last token. A text that is too short gives one shorter window.
    """

    @checked_call
    def __init__(self, tokens: ArrayLike, length: int, stride: int | None = None) -> None:
        length = checked("length", length, Positive)
        stride = checked("stride", stride, Positive | None)
        try:
            self.tokens = np.asarray(tokens)
        except (ValueError, TypeError) as error:  # rows of different lengths, or a tensor on a card
            raise UserError(f"`tokens` must be one flat sequence of ids ({first_sentence(error)}).") from None
        if self.tokens.size and self.tokens.dtype.kind not in "iu":
            raise UserError("`tokens` must be integer ids: encode a text first, or use model.data_loader.")
        if self.tokens.ndim != 1 or len(self.tokens) < 2:
            raise UserError("It takes a flat sequence of at least two tokens to make a window: give more text.")
        self.length = min(length, len(self.tokens) - 1)
        self.stride = stride or length
        self._last_start = len(self.tokens) - 1 - self.length
        self._starts = range(0, self._last_start + self.stride, self.stride)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, index: int) -> InputsAndTargets:
        start = min(self._starts[index], self._last_start)
        window = torch.from_numpy(self.tokens[start : start + self.length + 1].astype(np.int64))
        return window[:-1], window[1:]


@checked_call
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
) -> DataLoader[InputsAndTargets]:
    """Batches [B, length] over the documents, joined with the end-of-text token. The only batch is never dropped."""
    batch_size = checked("batch_size", batch_size, Positive)
    seed = checked("seed", seed, Seed | None)
    if not isinstance(tokenizer, Tokenizer):
        raise UserError(f"`tokenizer` must come from model.load_tokenizer, and is a {type(tokenizer).__name__}.")
    if not isinstance(documents, Iterable):
        raise UserError(f"`documents` must be a text or several, not a {type(documents).__name__}.")
    texts = [documents] if isinstance(documents, str) else documents
    tokens = tokenize_documents(([text] for text in texts), tokenizer)
    windows = WindowDataset(tokens, length, stride)
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    drop_last = drop_last and len(windows) >= batch_size
    return DataLoader(windows, batch_size, shuffle, drop_last=drop_last, generator=generator)
