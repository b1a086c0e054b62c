"""Converts a training state of format 1, whose vocabulary held tokens and merges rather than tokenizer.json."""

from typing import Any, Literal

import msgspec
import tokenizers

from model.tokenizers.byte_level import spell
from model.tokenizers.vocabulary import Vocabulary


class _Vocabulary(msgspec.Struct):
    kind: Literal["bpe", "characters"]
    pieces: list[bytes]
    merges: list[tuple[int, int]] = []  # pairs of ids
    added: list[dict[str, Any]] = []  # as in tokenizer.json
    special_tokens: dict[str, str] = {}
    add_prefix_space: bool = False
    chat_template: str | None = None


def convert_record(record: bytes) -> bytes:
    """The JSON of a format 1 record, as format 2 has it."""
    fields = msgspec.json.decode(record, type=dict[str, msgspec.Raw])
    old = msgspec.json.decode(fields["vocabulary"], type=_Vocabulary)
    return msgspec.json.encode({**fields, "vocabulary": _converted(old), "reads_tables": False})


def _converted(old: _Vocabulary) -> Vocabulary:
    is_bpe = old.kind == "bpe"
    names = [spell(piece) if is_bpe else piece.decode() for piece in old.pieces]
    for token in old.added:
        names[token["id"]] = token["content"]
    byte_level = {"type": "ByteLevel", "add_prefix_space": old.add_prefix_space, "trim_offsets": True}
    definition = {
        "added_tokens": old.added,
        "pre_tokenizer": byte_level if is_bpe else None,
        "decoder": byte_level if is_bpe else {"type": "Fuse"},
        "model": {
            "type": "BPE",
            "vocab": {name: index for index, name in enumerate(names)},
            "merges": [[names[left], names[right]] for left, right in old.merges],
        },
    }
    tokenizer = tokenizers.Tokenizer.from_buffer(msgspec.json.encode(definition))
    vocabulary = Vocabulary.of(tokenizer, old.special_tokens, old.chat_template)
    return msgspec.structs.replace(vocabulary, pieces=old.pieces)
