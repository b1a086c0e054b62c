"""Byte-level BPE as the files spell it, and what makes it safe to run on tiktoken."""

import hashlib
from itertools import pairwise

import msgspec

Pair = tuple[int, int]

# The files spell each byte as a visible character: itself where Latin-1 has one, else the next from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
_SPELLING = {byte: byte for byte in _VISIBLE} | {byte: 256 + n for n, byte in enumerate(_HIDDEN)}
_READING = dict.fromkeys(_HIDDEN, 0xFFFD) | {character: byte for byte, character in _SPELLING.items()}

_GPT2_DIGEST = "8254c5295cd22909deec2bbd75a65029001b661cdaccdf3630a02b9eb5501999"


def spell(piece: bytes) -> str:
    return piece.decode("latin-1").translate(_SPELLING)


def unspell(token: str) -> bytes:
    try:
        return token.translate(_READING).encode("latin-1")
    except UnicodeEncodeError:  # a token that was put in by hand stands for its own text
        return token.encode()


def is_gpt2(pieces: list[bytes], merges: list[Pair]) -> bool:
    """Whether these are GPT-2's own tokens and merges, with or without further tokens after them."""
    return hashlib.sha256(msgspec.msgpack.encode((pieces[:50257], merges))).hexdigest() == _GPT2_DIGEST


def reachable_merges(pieces: list[bytes], merges: list[Pair]) -> list[Pair]:
    """Drops the merges that can never happen, because a more urgent one always takes their bytes first.

    transformers joins two neighbours if that pair is listed, and tiktoken if their bytes together are a token. The
    two agree on every text exactly when each token is what its own bytes merge into, which is true of those kept.
    """
    if is_gpt2(pieces, merges):  # known to lose none
        return merges
    ranks = {(pieces[left], pieces[right]): rank for rank, (left, right) in enumerate(merges)}
    never = len(merges)

    def is_reached(left: bytes, right: bytes) -> bool:
        parts = [bytes([byte]) for byte in left + right]
        while len(parts) > 2:
            rank, at = min((ranks.get(pair, never), at) for at, pair in enumerate(pairwise(parts)))
            if rank == never:
                return False
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        return parts == [left, right]

    return [merges[rank] for pair, rank in sorted(ranks.items(), key=lambda item: item[1]) if is_reached(*pair)]
