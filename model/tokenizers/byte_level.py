"""Byte-level BPE: how its files spell bytes, and GPT-2's own vocabulary, which runs on tiktoken."""

import hashlib
import re
from itertools import pairwise
from typing import Any

import msgspec
import tiktoken

END_OF_TEXT = "<|endoftext|>"
GPT2_TOKENS = 50257

# The files spell each byte as a visible character: itself where Latin-1 has one, else the next from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
_SPELLING = {byte: byte for byte in _VISIBLE} | {byte: 256 + n for n, byte in enumerate(_HIDDEN)}
_READING = dict.fromkeys(_HIDDEN, 0xFFFD) | {character: byte for byte, character in _SPELLING.items()}

_GPT2_DIGEST = "57f1d91dc0704e70eb0fd099b0c689d02b8544e7bb74f561b2a6acd4d232f16f"  # of its vocabulary and merges
_WORDS = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s"  # GPT-2's
# Unicode's white space, which is `\s` above. Python's own has four control characters more.
_SPACES = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
_LONG_GAP = re.compile(f"[{_SPACES}](?<![{_SPACES}]{{2}})[{_SPACES}]{{1000,}}+(?!\\Z)")


def spell(piece: bytes) -> str:
    return piece.decode("latin-1").translate(_SPELLING)


def unspell(token: str) -> bytes:
    try:
        return token.translate(_READING).encode("latin-1")
    except UnicodeEncodeError:  # a token that was put in by hand stands for its own text
        return token.encode()


def is_gpt2(definition: dict[str, Any]) -> bool:
    """Whether a tokenizer.json, as `tokenizers` writes it, encodes every text as GPT-2's own does."""
    model = definition["model"]
    splitter = definition["pre_tokenizer"] or {}
    added = definition["added_tokens"]
    if definition["normalizer"] or splitter.get("type") != "ByteLevel" or model["type"] != "BPE":
        return False
    if splitter["add_prefix_space"] or not splitter["use_regex"] or model["ignore_merges"]:
        return False
    if [token["content"] for token in added] != [END_OF_TEXT]:
        return False
    if added[0]["lstrip"] or added[0]["rstrip"] or added[0]["single_word"]:
        return False
    return hashlib.sha256(msgspec.msgpack.encode((model["vocab"], model["merges"]))).hexdigest() == _GPT2_DIGEST


class GPT2Encoder:
    """GPT-2's ids are in the order of its merges, which is how tiktoken numbers tokens."""

    def __init__(self, pieces: list[bytes]) -> None:
        ranks = {piece: rank for rank, piece in enumerate(pieces[: GPT2_TOKENS - 1])}
        self._encoding = tiktoken.Encoding("gpt2", pat_str=_WORDS, mergeable_ranks=ranks, special_tokens={})

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for document in text.split(END_OF_TEXT):
            # Looking ahead at the end of a long gap overflows tiktoken's stack. A word always starts at the gap's
            # last character, so cutting there changes no token.
            cuts = [gap.end() - 1 for gap in _LONG_GAP.finditer(document)]
            for start, end in pairwise([0, *cuts, len(document)]):
                ids += self._encoding.encode_ordinary(document[start:end])
            ids.append(GPT2_TOKENS - 1)
        ids.pop()
        return ids
