"""Text to token ids and back, with the ids that transformers gives. Importing this does not import torch."""

import operator
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import msgspec
import tokenizers
from tokenizers.decoders import DecodeStream

from model.errors import HALF_A_CHARACTER, UserError, checked_call, first_sentence, has_half_a_character
from model.tokenizers.byte_level import GPT2Encoder
from model.tokenizers.chat_template import Messages, render_chat
from model.tokenizers.find import read_vocabulary
from model.tokenizers.long_texts import encode_in_parts
from model.tokenizers.vocabulary import Vocabulary

__all__ = ["Tokenizer", "Vocabulary", "read_vocabulary"]

_STREAM_CONTEXT = 8  # how many of a prompt's last tokens can decide how the next one reads


class Tokenizer:
    """GPT-2's own vocabulary runs on tiktoken, and every other on the `tokenizers` library."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        if not isinstance(vocabulary, Vocabulary):
            raise UserError("A Tokenizer is not made from a name or path: use model.load_tokenizer.")
        self.vocabulary = vocabulary
        self.size = vocabulary.size
        self.pieces = vocabulary.pieces  # each id's bytes, as they read in the middle of a text
        self.eos_id = vocabulary.eos_id
        self.start_ids = vocabulary.start_ids  # the tokens that go before a prompt; `encode` does not add them
        self.special_ids = frozenset(token.id for token in vocabulary.added if token.special)
        self.special_tokens = vocabulary.special_tokens
        self.chat_template = vocabulary.chat_template
        self._gpt2 = GPT2Encoder(self.pieces) if vocabulary.is_gpt2 else None
        self._library = None if vocabulary.is_gpt2 else _library_tokenizer(vocabulary)

    @cached_property
    def most_characters_a_token(self) -> int | None:
        """None if there may be no bound: many tokenizers drop white space, or make one token of any unknown word."""
        return max(map(len, self.pieces)) if self.vocabulary.is_gpt2 else None

    @checked_call
    def encode(self, text: str) -> list[int]:
        """`<|endoftext|>` and other added tokens in the text are those tokens."""
        _check_text(text)
        if self._gpt2:
            return self._gpt2.encode(text)
        return [index for ids in self.encode_stream([text]) for index in ids]

    @checked_call
    def encode_chat(self, messages: Messages, add_generation_prompt: bool = True) -> list[int]:
        """The prompt that /v1/chat/completions makes of a conversation, with the model's chat template."""
        if not self.chat_template:
            raise UserError("This model has no chat template: train it on examples, or give it a plain prompt.")
        try:
            checked = msgspec.convert(messages, Messages)
        except msgspec.ValidationError:
            checked = []
        if not checked or not all(message.keys() >= {"role", "content"} for message in checked):
            raise UserError('`messages` must be a list such as [{"role": "user", "content": "Hello"}].')
        return self.encode(render_chat(self.vocabulary, checked, add_generation_prompt))

    def encode_stream(self, parts: Iterable[str]) -> Iterator[list[int]]:
        """The ids of one text that arrives in parts, cut anywhere, in memory that does not grow with the text."""
        encode = self._gpt2.encode if self._gpt2 else self._encode_with_library
        for ids in encode_in_parts(map(_check_text, parts), encode):
            if ids and max(ids) >= self.size:
                raise self._beyond_the_model(max(ids))
            yield ids

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """Where each token of `encode(text)` starts and stops, in the text's UTF-8 bytes."""
        pieces = [self.pieces[index] for index in self.encode(text)]
        if self._library is None or b"".join(pieces) == text.encode():
            return list(pairwise(accumulate(map(len, pieces), initial=0)))
        lengths = (len(character.encode()) for character in text)
        bytes_before = array("q", accumulate(lengths, initial=0))
        spans = self._library.encode(text, add_special_tokens=False).offsets  # in characters
        return [(bytes_before[start], bytes_before[stop]) for start, stop in spans]

    @checked_call
    def decode(self, ids: Iterable[int]) -> str:
        """Bytes that are not UTF-8 become U+FFFD. Spaces are never tidied."""
        checked = self._check_ids(ids)
        if self._library and self.vocabulary.kind == "other":
            return str(self._library.decode(checked, skip_special_tokens=False))
        return b"".join([self.pieces[index] for index in checked]).decode(errors="replace")

    def decode_stream(self, prompt_ids: Sequence[int]) -> Callable[[int], bytes]:
        """A function that takes each new token's id, in order, and returns the bytes that it adds after the prompt."""
        library = self._library
        if library is None or self.vocabulary.kind != "other":
            return self.pieces.__getitem__
        context = [int(index) for index in prompt_ids[-_STREAM_CONTEXT:] if self._is_whole_text(index)]
        if len(prompt_ids) and not context:  # it ends in bare bytes, after which every token reads as its piece
            return self.pieces.__getitem__
        stream = DecodeStream(ids=context, skip_special_tokens=False)

        def step(index: int) -> bytes:
            # The library would hold back part of a character, and lose it if the text ended there.
            if not self._is_whole_text(index):
                return self.pieces[index]
            return str(stream.step(library, int(index)) or "").encode()

        return step

    def _is_whole_text(self, index: int) -> bool:
        return not self.pieces[index].decode(errors="replace").endswith("\ufffd")

    def _encode_with_library(self, text: str) -> list[int]:
        ids = self._try_to_encode(text)
        if isinstance(ids, list):
            return ids
        for kind, parts in (("character", text), ("word", text.split())):
            for part in dict.fromkeys(parts):
                if not isinstance(self._try_to_encode(part), list):
                    raise UserError(f"This model's vocabulary lacks the {kind} {part[:40]!r}: remove it from the text.")
        raise UserError(f"This model's tokenizer cannot encode the text ({first_sentence(ids)}): change the text.")

    def _try_to_encode(self, text: str) -> list[int] | Exception:
        assert self._library
        try:
            return list(self._library.encode(text, add_special_tokens=False).ids)
        except Exception as error:  # the library raises no narrower class
            return error

    def _beyond_the_model(self, index: int) -> UserError:
        assert self._library
        return UserError(
            f"The text has the token {self._library.id_to_token(index)!r} (id {index}), and the model has only "
            f"{self.size} rows: remove it from the text, or give the model's own tokenizer as `tokenizer`."
        )

    def _check_ids(self, ids: Iterable[int]) -> list[int]:
        try:
            checked = [operator.index(index) for index in ids]
        except TypeError:
            raise UserError("`ids` must be a flat sequence of integers: decode one row at a time.") from None
        for index in (min(checked, default=0), max(checked, default=0)):
            if not 0 <= index < self.size:
                raise UserError(f"There is no token {index}: this tokenizer's ids are 0 to {self.size - 1}.")
        return checked


def _library_tokenizer(vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer.from_str(vocabulary.definition)
    tokenizer.encode_special_tokens = vocabulary.split_special_tokens
    if isinstance(tokenizer.model, tokenizers.models.BPE) and tokenizer.model.unk_token is None:
        # With no unknown token, BPE drops the characters that it lacks. With one that it lacks too, it raises an error.
        tokenizer.model.unk_token = "<no unknown token>"
    return tokenizer


def _check_text(text: str) -> str:
    if not isinstance(text, str):
        raise UserError(f"`text` must be a string, not a {type(text).__name__}: encode one text at a time.")
    if has_half_a_character(text):
        raise UserError(f"The text {HALF_A_CHARACTER}.")
    return text
