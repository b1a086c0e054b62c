"""Encodes a long text a part at a time, with the ids that encoding it whole would give.

The `tokenizers` library needs over a hundred bytes for each byte of text, and holds Python's lock while it works.
Only a run of more than `PART` characters with no white space in it can come out as other tokens, for the same text.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

from model.errors import UserError

Encode = Callable[[str], list[int]]

PART = 32_768  # characters
_CONTEXT = 256  # the characters on each side of a cut that are taken to decide its tokens
_TRIES = 64
_WORD_END = re.compile(r"(?<=\S)\s")


def encode_in_parts(parts: Iterable[str], encode: Encode) -> Iterator[list[int]]:
    """Each part is encoded behind the end of the one before, since many tokenizers mark the start of a text."""
    context = ""  # the end of the text that has been encoded
    pending = ""
    for part in parts:
        for start in range(0, len(part), PART):
            pending += part[start : start + PART]
            if len(pending) >= 2 * PART:
                cut = _find_cut(pending, encode)
                yield _encode_after(context, pending[:cut], encode)
                context = _context_before(pending, cut)
                pending = pending[cut:]
    yield _encode_after(context, pending, encode)


def _encode_after(context: str, text: str, encode: Encode) -> list[int]:
    """The ids that `text` adds. If a token reaches across after all, it is encoded alone, so that nothing is lost."""
    if not context:
        return encode(text)
    before = encode(context)
    ids = encode(context + text)
    return ids[len(before) :] if ids[: len(before)] == before else encode(text)


def _find_cut(text: str, encode: Encode) -> int:
    """A place in the last part that no token reaches across: the end of a word, if the part has one."""
    first = len(text) - PART
    word_ends = (match.start() for match in _WORD_END.finditer(text, first, len(text) - _CONTEXT))
    for cut in chain(islice(word_ends, _TRIES), range(first, first + _TRIES)):
        before = _context_before(text, cut)
        try:
            tokens = encode(before)
            if encode(before + _context_after(text, cut))[: len(tokens)] == tokens:
                return cut
        except UserError:  # half of a word or of an added token may be more than the vocabulary can spell
            continue
    return first


def _context_before(text: str, cut: int) -> str:
    """It begins between two words, if it can."""
    word_end = _WORD_END.search(text, cut - 2 * _CONTEXT, cut - _CONTEXT)
    return text[word_end.start() if word_end else cut - _CONTEXT : cut]


def _context_after(text: str, cut: int) -> str:
    """It ends between two words, if it can."""
    word_end = _WORD_END.search(text, cut + _CONTEXT, cut + 2 * _CONTEXT)
    return text[cut : word_end.start() if word_end else cut + _CONTEXT]
