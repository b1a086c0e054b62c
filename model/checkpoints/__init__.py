"""Opens hub names, folders and checkpoint files, and saves Hugging Face folders.

A checkpoint passes through `folders` (which files), `containers` (their tensors and settings), `adapters` (a LoRA on
top), `layouts` (whose names those are) and `assemble` (the network). `generation` reads how its texts end, and
`classifiers` a head that classifies them.
"""

import logging
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from model import hub
from model.checkpoints import folders, generation
from model.checkpoints.assemble import assemble
from model.checkpoints.classifiers import classifier_of
from model.checkpoints.export import save_folder
from model.files import Folder
from model.networks.bigram import Bigram
from model.networks.classifier import Classifier
from model.networks.gpt2 import GPT
from model.tokenizers import characters
from model.tokenizers.byte_level import GPT2_TOKENS
from model.tokenizers.find import find_vocabulary, read_vocabulary
from model.tokenizers.tokenizer import Tokenizer
from model.tokenizers.vocabulary import Vocabulary

__all__ = ["Checkpoint", "load_network", "open_checkpoint", "save_folder", "vocabulary_of"]

_GPT2 = hub.REPOSITORIES["gpt2"]
_APPENDED_TOKENS = 8  # a tokenizer class appends its special tokens where the files lack them

log = logging.getLogger("gpt2")


@dataclass(frozen=True)
class Checkpoint:
    network: GPT | Bigram  # if it was read from files: fp32, on the CPU, in eval mode
    vocabulary: Vocabulary | None  # without one, the model takes and gives token ids only
    name: str  # what to call it in replies: never a whole path
    hub_id: str | None  # where a client can load the same tokenizer
    vocab_size: int  # the ids that may be sampled: the network's, less its padding rows
    end_ids: tuple[int, ...] = ()  # every id that ends a text
    sampling_defaults: dict[str, float | int] = field(default_factory=dict)  # by the names of /generate's options
    generation_config: dict[str, Any] = field(default_factory=dict)  # the generation_config.json to save with it
    classifier: Classifier | None = None

    @classmethod
    def of_network(cls, network: GPT | Bigram, tokenizer: str | Path | Tokenizer | None = None) -> "Checkpoint":
        """For a network in memory, which is used as it is. Without a `tokenizer` it gets GPT-2's, if its rows fit."""
        rows = network.config.vocab_size
        if tokenizer is None and not _fits(GPT2_TOKENS, rows):
            return cls(network, None, "model", None, rows)
        vocabulary = vocabulary_of(_GPT2 if tokenizer is None else tokenizer).within(rows)
        end_ids = generation.end_ids([], vocabulary, vocabulary.size)
        return cls(network, vocabulary, "model", _hub_id(vocabulary, None), vocabulary.size, end_ids)


def vocabulary_of(tokenizer: str | Path | Tokenizer) -> Vocabulary:
    return tokenizer.vocabulary if isinstance(tokenizer, Tokenizer) else read_vocabulary(tokenizer)


def load_network(name_or_path: str | Path, heads: int | None = None, revision: str | None = None) -> GPT | Bigram:
    """A copy, where `open_checkpoint` maps the file: the caller may well save over it."""
    network, _ = assemble(folders.read(hub.open_place(name_or_path, revision)).contents, heads)
    return deepcopy(network)


def open_checkpoint(
    name_or_path: str | Path,
    heads: int | None = None,
    tokenizer: str | Path | Tokenizer | None = None,
    revision: str | None = None,
    keep_classifier: bool = True,
) -> Checkpoint:
    """The network and its tokenizer. `heads` is for files that do not record it; `tokenizer` replaces their own.

    `revision` is a branch, tag or commit of a hub model.
    """
    place = hub.open_place(name_or_path, revision)
    source = folders.read(place)
    network, head = assemble(source.contents, heads, keep_classifier)
    rows = network.config.vocab_size

    vocabulary: Vocabulary | None
    if tokenizer is None:
        vocabulary, home = _own_vocabulary(source, rows)
    else:
        vocabulary = vocabulary_of(tokenizer)
        home = None if isinstance(tokenizer, Tokenizer) else hub.open_place(tokenizer).folder
    if vocabulary is not None and vocabulary.size > rows + _APPENDED_TOKENS:
        log.warning(
            "The tokenizer has %d tokens and the model only %d rows, so a text that needs the others is refused.",
            vocabulary.size,
            rows,
        )
    vocabulary = vocabulary and vocabulary.within(rows)
    vocab_size = rows if vocabulary is None else vocabulary.size

    config = generation.read_config(source.settings_folders)
    end_ids = generation.end_ids([config, source.contents.settings], vocabulary, vocab_size)
    if vocabulary is not None and vocabulary.eos_id is None and end_ids:
        vocabulary = msgspec.structs.replace(vocabulary, eos_id=end_ids[0])
    return Checkpoint(
        network=network,
        vocabulary=vocabulary,
        name=str(name_or_path) if isinstance(place.folder, hub.Repository) else _last_part(Path(str(place))),
        hub_id=None if vocabulary is None else _hub_id(vocabulary, home),
        vocab_size=vocab_size,
        end_ids=end_ids,
        sampling_defaults=generation.sampling_defaults(config, str(place)),
        generation_config=generation.to_save(config, end_ids, vocabulary),
        classifier=classifier_of(head, source.settings_folders, vocabulary, source.contents.origin) if head else None,
    )


def _own_vocabulary(source: folders.CheckpointFiles, rows: int) -> tuple[Vocabulary | None, Folder | None]:
    """The checkpoint's vocabulary, and the folder that it is in. GPT-2's is for a checkpoint that has no such files."""
    if stored := characters.from_table(source.contents.settings):
        return stored, None
    for folder in source.tokenizer_folders:
        vocabulary = find_vocabulary(folder)
        if vocabulary is None:
            continue
        if (
            not source.may_share_folder
            or _fits(vocabulary.size, rows)
            or 0 < vocabulary.size - rows <= _APPENDED_TOKENS
        ):
            return vocabulary, folder
        log.warning(
            "The tokenizer in %s is not used: its %d tokens do not fit the model's %d rows.",
            folder,
            vocabulary.size,
            rows,
        )
    named_class = source.contents.settings.get("tokenizer_class") or "GPT2Tokenizer"
    if not _fits(GPT2_TOKENS, rows) or not str(named_class).startswith("GPT2"):
        return None, None
    if rows > GPT2_TOKENS and rows % 8:  # padding makes a round number
        log.warning(
            "%s has no tokenizer, so it gets GPT-2's, and its last %d rows are never drawn. If they are added tokens, "
            "give its own as `tokenizer`.",
            source.contents.origin,
            rows - GPT2_TOKENS,
        )
    return read_vocabulary(_GPT2), None


def _fits(tokens: int, rows: int) -> bool:
    """Whether the rows are these tokens and some padding: 50,257 becomes 50,304, or at most 51,200."""
    return tokens <= rows <= max(1.02 * tokens, tokens + -tokens % 128)


def _last_part(path: Path) -> str:
    return path.resolve().name if path.name in ("", "..") else path.name


def _hub_id(vocabulary: Vocabulary, home: Folder | None) -> str | None:
    if isinstance(home, hub.Repository) and str(home) == home.name:
        return home.name
    return _GPT2 if vocabulary.is_gpt2 and not vocabulary.start_ids else None
