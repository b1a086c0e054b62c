"""The served model as the HTTP side sees it: its limits, and the way between text and token ids."""

from app.api.errors import ApiError
from app.engine.messages import ModelInfo
from model.errors import UserError
from model.tokenizers.tokenizer import Tokenizer


class ServedModel:
    def __init__(self, info: ModelInfo) -> None:
        self.info = info
        self.optional_tokenizer = tokenizer = Tokenizer(info.vocabulary) if info.vocabulary else None
        self.eos_id = tokenizer.eos_id if tokenizer else None
        self.special_ids = tokenizer.special_ids if tokenizer else frozenset()
        self.pieces = tokenizer.pieces if tokenizer else [b""] * info.vocab_size  # each token's bytes
        self.texts = [piece.decode(errors="replace") for piece in self.pieces]
        self.longest_piece = max(map(len, self.pieces))

    def tokenizer(self, field: str) -> Tokenizer:
        if self.optional_tokenizer is None:
            raise ApiError(
                f"`{field}` needs a tokenizer, and this model has none: use token ids, or serve it with --tokenizer.",
                field,
            )
        return self.optional_tokenizer

    def encode(self, text: str, field: str) -> list[int]:
        tokenizer = self.tokenizer(field)
        try:
            return tokenizer.encode(text)
        except UserError as error:
            raise ApiError(f"`{field}` cannot be tokenized. {error}", field) from None

    def decode(self, ids: list[int]) -> str:
        return self.optional_tokenizer.decode(ids) if self.optional_tokenizer else ""

    def checked(self, ids: list[int], field: str) -> list[int]:
        """Every id passes through here on its way to a kernel, where a bad one would be read out of bounds."""
        if ids and not 0 <= min(ids) <= max(ids) < self.info.vocab_size:
            raise ApiError(f"`{field}` holds a token id outside 0 to {self.info.vocab_size - 1}.", field)
        return ids
