"""What a client has to know about the engine's model: its limits, and the way between text and token ids."""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from functools import cached_property

from msgspec import Struct, msgpack

from model.errors import ParameterError, UserError
from model.networks.classifier import Classifier
from model.tokenizers.tokenizer import Tokenizer
from model.tokenizers.vocabulary import Vocabulary


class ModelInfo(Struct, kw_only=True, dict=True):
    """The fields can travel to another process. The rest is derived there, on first use."""

    name: str
    hub_id: str | None
    context: int
    vocab_size: int
    vocabulary: Vocabulary | None
    end_ids: tuple[int, ...]
    sampling_defaults: dict[str, int | float]  # the checkpoint's own
    device: str
    backend: str
    max_batch: int
    width: int = 0  # of an embedding. A bigram has none
    classifier: Classifier | None = None

    def __repr__(self) -> str:
        return f"<{self.name} on {self.device} ({self.backend})>"

    def share_vocabulary(self, others: list["ModelInfo"]) -> None:
        """Takes the vocabulary of another model that has an equal one, so that what follows from it exists once."""
        for other in others:
            if (other.vocabulary, other.vocab_size) == (self.vocabulary, self.vocab_size):
                self.vocabulary = other.vocabulary
                self.__dict__ = other.__dict__  # the cached properties, which may depend on nothing else
                return

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        return Tokenizer(self.vocabulary) if self.vocabulary else None

    @cached_property
    def special_ids(self) -> frozenset[int]:
        return self.tokenizer.special_ids if self.tokenizer else frozenset()

    @cached_property
    def pieces(self) -> list[bytes]:
        """Each token's bytes."""
        return self.tokenizer.pieces if self.tokenizer else [b""] * self.vocab_size

    @cached_property
    def vocabulary_digest(self) -> str | None:
        """The same for two models if their ids stand for the same bytes."""
        return hashlib.sha256(msgpack.encode(self.vocabulary.pieces)).hexdigest() if self.vocabulary else None

    @cached_property
    def texts(self) -> list[str]:
        """Each token's text. A part of a character reads as U+FFFD."""
        return [piece.decode(errors="replace") for piece in self.pieces]

    @cached_property
    def token_names(self) -> list[str]:
        """A different name for each token: its text, or as OpenAI writes a part of a character, `bytes:\\xf0\\x9f`."""
        names: dict[str, None] = {}  # the later of two twins keeps the text: tokens for single bytes come first
        for id, (piece, text) in reversed(list(enumerate(zip(self.pieces, self.texts, strict=True)))):
            name = text if text.encode() == piece else "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
            names[name if name and name not in names else f"token_id:{id}"] = None
        return list(reversed(names))

    @cached_property
    def piece_values(self) -> list[tuple[int, ...]]:
        """Each token's bytes as numbers, which JSON can hold."""
        return [tuple(piece) for piece in self.pieces]

    @cached_property
    def _sorted_pieces(self) -> tuple[list[bytes], list[int]]:
        """Every token's bytes in order, and their ids. A special token spells nothing."""
        ids = sorted(set(range(self.vocab_size)) - self.special_ids, key=self.pieces.__getitem__)
        return [self.pieces[id] for id in ids], ids

    def tokens_beginning_with(self, tokens: list[int]) -> list[int]:
        """Those whose bytes begin with the bytes of all of these."""
        start = b"".join(self.pieces[token] for token in tokens)
        pieces, ids = self._sorted_pieces
        return ids[bisect_left(pieces, start) : bisect_right(pieces, start, key=lambda piece: piece[: len(start)])]

    @property
    def start_ids(self) -> list[int]:
        """The tokens that go before a prompt that is given as text."""
        return self.vocabulary.start_ids if self.vocabulary else []

    @property
    def open_ended_length(self) -> int:
        """`max_tokens` for a request that would otherwise go on to the context's edge."""
        return int(self.sampling_defaults.get("max_tokens", self.context))

    @cached_property
    def boundary_ids(self) -> frozenset[int]:
        """The tokens that show a word to be over: those that begin with white space, and those that end a text.

        There are none if no token begins with white space, as when each word's last token marks its end.
        """
        if self.vocabulary is None:
            return frozenset()
        pieces = enumerate(self.vocabulary.pieces)
        spaced = [id for id, piece in pieces if piece.decode(errors="replace")[:1].isspace()]
        ends = [*self.end_ids, self.vocabulary.eos_id, self.vocabulary.id_of("sep_token")]
        return frozenset(id for id in spaced + ends if id is not None and spaced)

    def require_language_model(self, action: str) -> None:
        if self.classifier:
            raise UserError(
                f"{self.name} cannot {action}: it is a classifier, whose head gives classes in place of the next "
                "token. Use `classify`, or load a language model."
            )

    def require_tokenizer(self, field: str) -> Tokenizer:
        if self.tokenizer is None:
            message = (
                f"`{field}` needs a tokenizer, and this model has none: use token ids, or load it with `tokenizer`."
            )
            raise ParameterError(message, field)
        return self.tokenizer

    def encode(self, text: str, field: str) -> list[int]:
        tokenizer = self.require_tokenizer(field)
        try:
            return tokenizer.encode(text)
        except UserError as error:
            raise ParameterError(f"`{field}` cannot be tokenized. {error}", field) from None

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids) if self.tokenizer else ""

    def decode_stream(self, prompt_ids: list[int]) -> Callable[[int], bytes]:
        return self.tokenizer.decode_stream(prompt_ids) if self.tokenizer else self.pieces.__getitem__

    def check_ids(self, ids: list[int], field: str) -> None:
        """Every id passes through here on its way to a kernel, where a bad one would be read out of bounds."""
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            raise ParameterError(f"`{field}` holds a token id outside 0 to {self.vocab_size - 1}.", field)
