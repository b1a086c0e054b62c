"""Text to token ids and back, with the ids that transformers gives. Importing this does not import torch."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

import tiktoken

from model.errors import UserError
from model.tokenizers.find import read_vocabulary
from model.tokenizers.vocabulary import AddedToken, Vocabulary

__all__ = ["Tokenizer", "Vocabulary", "read_vocabulary"]

_WORDS = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"  # GPT-2's
# Unicode's white space, which is `\s` above. Python's own has four control characters more.
_SPACES = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_LONG_GAP = re.compile(f"[{_SPACES}](?<![{_SPACES}]{{2}})[{_SPACES}]{{1000,}}+(?!\\Z)")
_ABSENT = -1


class _BytePairs:
    """tiktoken numbers tokens by the urgency of their merges, so its numbers are translated to the vocabulary's."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        pieces = vocabulary.pieces
        ranked = [bytes([byte]) for byte in range(256)] + [pieces[a] + pieces[b] for a, b in vocabulary.merges]
        ids = dict(zip(reversed(pieces), reversed(range(len(pieces))), strict=True))  # an added twin comes second
        self._ids = [ids.get(piece, _ABSENT) for piece in ranked]
        self._add_prefix_space = vocabulary.add_prefix_space
        ranks = {piece: rank for rank, piece in enumerate(ranked)}
        self._encoding = tiktoken.Encoding("checkpoint", pat_str=_WORDS, mergeable_ranks=ranks, special_tokens={})

    def encode(self, text: str) -> list[int]:
        if self._add_prefix_space and not text.startswith(" "):
            text = " " + text
        # Looking ahead at the end of a long gap overflows tiktoken's stack. A word always starts at the gap's last
        # character, so cutting there changes no token.
        cuts = [gap.end() - 1 for gap in _LONG_GAP.finditer(text)]
        parts = (text[start:end] for start, end in zip([0, *cuts], [*cuts, len(text)], strict=True))
        return [self._ids[rank] for part in parts for rank in self._encoding.encode_ordinary(part)]


class _Characters:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._ids = {piece.decode(): index for index, piece in enumerate(vocabulary.pieces)}

    def encode(self, text: str) -> list[int]:
        return [self._ids.get(character, _ABSENT) for character in text]


class _AddedTokens:
    """Cuts added tokens out of text: the leftmost first, and there the longest."""

    def __init__(self, tokens: list[AddedToken]) -> None:
        self._tokens = {token.content: token for token in tokens}
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._tokens, key=len, reverse=True))))

    def split(self, parts: Iterable[str | int]) -> Iterator[str | int]:
        for part in parts:
            if isinstance(part, int):
                yield part
                continue
            start, strip_next = 0, ""
            for match in self._pattern.finditer(part):
                token = self._tokens[match[0]]
                yield part[start : match.start()].lstrip(strip_next).rstrip(_SPACES if token.lstrip else "")
                yield token.id
                start, strip_next = match.end(), _SPACES if token.rstrip else ""
            yield part[start:].lstrip(strip_next)


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.start_ids: list[int] = []  # the tokens that go before a prompt; `encode` does not add them
        self.size = vocabulary.size
        self.pieces = vocabulary.pieces
        self.eos_id = vocabulary.eos_id
        self.special_ids = frozenset(token.id for token in vocabulary.added if token.special)
        self.special_tokens = vocabulary.special_tokens
        self.chat_template = vocabulary.chat_template
        self._plain = _BytePairs(vocabulary) if vocabulary.kind == "bpe" else _Characters(vocabulary)
        rounds = ([token for token in vocabulary.added if token.normalized == late] for late in (False, True))
        self._added = [_AddedTokens(tokens) for tokens in rounds if tokens]

    def encode(self, text: str) -> list[int]:
        """`<|endoftext|>` and other added tokens in the text are those tokens."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(f"The text has half of a surrogate pair at position {error.start}: remove it.") from error
        parts: Iterable[str | int] = [text]
        for added in self._added:
            parts = added.split(parts)
        ids: list[int] = []
        for part in parts:
            if isinstance(part, int):
                ids.append(part)
            elif part:
                ids += self._encode_plain(part)
        return ids

    def _encode_plain(self, text: str) -> list[int]:
        ids = self._plain.encode(text)
        if _ABSENT in ids:
            lacking = next((each for each in dict.fromkeys(text) if _ABSENT in self._plain.encode(each)), text[0])
            raise UserError(f"This model's vocabulary lacks the character {lacking!r}: remove it from the text.")
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """Bytes that are not UTF-8 become U+FFFD. Spaces are never tidied."""
        return b"".join([self.pieces[index] for index in ids]).decode(errors="replace")

    def decode_stream(self, prompt_ids: Sequence[int]) -> Callable[[int], bytes]:
        """A function that takes each new token's id, in order, and returns the bytes that it adds after the prompt."""
        return self.pieces.__getitem__
