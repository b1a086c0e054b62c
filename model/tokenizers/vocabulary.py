"""A tokenizer as plain data, which can travel between processes as msgpack."""

import re
from collections.abc import Iterable
from typing import Any, Literal

import msgspec
import tokenizers
from msgspec import Struct
from tokenizers import decoders, models

from model.tokenizers import byte_level

# "bpe" is byte-level BPE. In it and in "characters", a text is its tokens' pieces end to end. In "other", such as
# WordPiece or Unigram, what a token adds can depend on the tokens before it.
Kind = Literal["bpe", "characters", "other"]

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")  # how SentencePiece writes the bytes of a character that it lacks


class AddedToken(Struct, frozen=True):
    """Text that is one token wherever it stands."""

    id: int
    content: str
    special: bool = False


class Vocabulary(Struct, frozen=True, kw_only=True):
    definition: str  # the text of tokenizer.json
    special_tokens: dict[str, str] = {}  # by role: {"eos_token": "<|endoftext|>"}
    chat_template: str | None = None
    split_special_tokens: bool = False  # in a text, they are ordinary characters

    # These follow from the above, and are worked out once.
    kind: Kind
    is_gpt2: bool  # it encodes as GPT-2's own does
    pieces: list[bytes]  # each id's bytes, as they read in the middle of a text
    added: list[AddedToken] = []
    start_ids: list[int] = []  # the tokens that go before a prompt
    eos_id: int | None = None

    def __repr__(self) -> str:
        return f"<Vocabulary of {self.size} tokens, {self.kind}>"

    @classmethod
    def of(
        cls,
        tokenizer: tokenizers.Tokenizer,
        special_tokens: dict[str, str],
        chat_template: str | None = None,
        split_special_tokens: bool = False,
    ) -> "Vocabulary":
        # These serve batches for training. Here they would cut a prompt, pad it, or encode it at random.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if isinstance(tokenizer.model, models.BPE):
            tokenizer.model.dropout = None
        text = tokenizer.to_str()
        definition = msgspec.json.decode(text)
        added = msgspec.convert(definition["added_tokens"], list[AddedToken])
        kind = _kind_of(definition)
        eos_token = special_tokens.get("eos_token")
        return cls(
            definition=text,
            special_tokens=special_tokens,
            chat_template=chat_template,
            split_special_tokens=split_special_tokens,
            kind=kind,
            is_gpt2=kind == "bpe" and not split_special_tokens and byte_level.is_gpt2(definition),
            pieces=_pieces(tokenizer, kind, added),
            added=added,
            start_ids=framing_ids(tokenizer)[0],
            eos_id=None if eos_token is None else tokenizer.token_to_id(eos_token),
        )

    @classmethod
    def of_characters(cls, characters: Iterable[str], eos_token: str | None = None) -> "Vocabulary":
        """One token a character, numbered in the order given, then `eos_token` if one is given."""
        ids = {character: index for index, character in enumerate(characters)}
        tokenizer = tokenizers.Tokenizer(models.BPE(ids, merges=[]))
        tokenizer.decoder = decoders.Fuse()
        vocabulary = cls.of(tokenizer, {})
        return vocabulary if eos_token is None else vocabulary.with_end_token(eos_token)

    def with_end_token(self, content: str) -> "Vocabulary":
        """A token that is new gets the next id."""
        tokenizer = tokenizers.Tokenizer.from_str(self.definition)
        tokenizer.add_special_tokens([content])
        special_tokens = self.special_tokens | {"eos_token": content}
        return self.of(tokenizer, special_tokens, self.chat_template, self.split_special_tokens)

    @property
    def size(self) -> int:
        return len(self.pieces)

    def id_of(self, role: str) -> int | None:
        """The id of the special token that plays `role`, such as "bos_token"."""
        return next((token.id for token in self.added if token.content == self.special_tokens.get(role)), None)

    def within(self, rows: int) -> "Vocabulary":
        """For a model with only so many rows. A text that needs a token beyond them is refused when it is encoded."""
        if self.size <= rows:
            return self
        return msgspec.structs.replace(
            self,
            is_gpt2=False,
            pieces=self.pieces[:rows],
            added=[token for token in self.added if token.id < rows],
            start_ids=[index for index in self.start_ids if index < rows],
            eos_id=self.eos_id if self.eos_id is not None and self.eos_id < rows else None,
        )


def _kind_of(definition: dict[str, Any]) -> Kind:
    decoder = definition["decoder"] or definition["pre_tokenizer"] or {}  # byte-level BPE is often saved without one
    steps = [step["type"] for step in decoder.get("decoders", [decoder]) if step]
    if steps == ["ByteLevel"]:
        return "bpe"
    return "characters" if steps == ["Fuse"] and not definition["model"].get("merges", True) else "other"


def _pieces(tokenizer: tokenizers.Tokenizer, kind: Kind, added: list[AddedToken]) -> list[bytes]:
    """An id that the tokenizer skips has no bytes."""
    decoder = tokenizer.decoder
    reads_byte_tokens = decoder is not None and decoder.decode(["<0x41>"]) == "A"

    def piece_of(token: str) -> bytes:
        if kind == "bpe":
            return byte_level.unspell(token)
        if reads_byte_tokens and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        if decoder is None:
            return f" {token}".encode()
        return str(decoder.decode(["a", token])).removeprefix("a").encode()  # a first token may lose its space

    by_id = {index: piece_of(token) for token, index in tokenizer.get_vocab().items()}
    if kind == "bpe":  # an added token is written as it reads, unless it was in the vocabulary already
        new = (token for token in added if tokenizer.model.token_to_id(token.content) is None)
        by_id |= {token.id: token.content.encode() for token in new}
    return [by_id.get(index, b"") for index in range(max(by_id, default=-1) + 1)]


def framing_ids(tokenizer: tokenizers.Tokenizer) -> tuple[list[int], list[int]]:
    """What the post-processor puts before a text of one token, and what it puts after."""
    one_token = tokenizers.Tokenizer(models.WordLevel({"a": 0}, unk_token="a")).encode("a")
    framed = tokenizer.post_process(one_token)
    place = framed.special_tokens_mask.index(0)
    return list(framed.ids[:place]), list(framed.ids[place + 1 :])
