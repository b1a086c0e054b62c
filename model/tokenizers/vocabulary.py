"""A tokenizer as plain data, which can travel between processes as msgpack."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct


class AddedToken(Struct, frozen=True):
    """Text that is one token wherever it stands. The fields are those of tokenizer.json."""

    id: int
    content: str
    special: bool = False
    lstrip: bool = False  # it swallows the white space before it
    rstrip: bool = False  # and after it
    normalized: bool = False  # it is looked for only between the tokens that are not
    single_word: bool = False


class Vocabulary(Struct, frozen=True, kw_only=True):
    kind: Literal["bpe", "characters"]
    pieces: list[bytes]  # each id's bytes
    merges: list[tuple[int, int]] = []  # pairs of ids, the most urgent first; every one of them can happen
    added: list[AddedToken] = []
    special_tokens: dict[str, str] = {}  # the text of bos_token, eos_token, pad_token and unk_token, as far as set
    add_prefix_space: bool = False
    chat_template: str | None = None

    @classmethod
    def of_characters(cls, characters: Iterable[str]) -> "Vocabulary":
        """One token a character, numbered in the order given."""
        return cls(kind="characters", pieces=[character.encode() for character in characters])

    @classmethod
    def of_text(cls, text: str, eos_token: str | None = None) -> "Vocabulary":
        """The text's distinct characters in sorted order, then `eos_token` if one is given."""
        if eos_token is None:
            return cls.of_characters(sorted(set(text)))
        pieces = [*cls.of_text(text.replace(eos_token, "")).pieces, eos_token.encode()]
        eos = AddedToken(len(pieces) - 1, eos_token, special=True)
        return cls(kind="characters", pieces=pieces, added=[eos], special_tokens={"eos_token": eos_token})

    @property
    def size(self) -> int:
        return len(self.pieces)

    @property
    def eos_id(self) -> int | None:
        return self.id_of("eos_token")

    def id_of(self, role: str) -> int | None:
        """The id of the special token that plays `role`, such as "bos_token"."""
        return next((token.id for token in self.added if token.content == self.special_tokens.get(role)), None)
