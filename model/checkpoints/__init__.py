"""Opens hub names, folders and checkpoint files, and saves Hugging Face folders.

A checkpoint passes through `folders` (which files), `containers` (their tensors and settings), `layouts` (whose names
those are) and `assemble` (the network).
"""

from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path

from model import hub
from model.checkpoints import folders
from model.checkpoints.assemble import assemble
from model.checkpoints.contents import Contents
from model.checkpoints.export import save_folder
from model.errors import UserError
from model.networks.bigram import Bigram
from model.networks.gpt2 import GPT
from model.tokenizers import bpe, characters
from model.tokenizers.find import find_vocabulary, read_vocabulary
from model.tokenizers.tokenizer import Tokenizer
from model.tokenizers.vocabulary import Vocabulary

__all__ = ["Checkpoint", "load_network", "open_checkpoint", "save_folder"]

_GPT2 = hub.REPOSITORIES["gpt2"]
_GPT2_TOKENS = 50257


@dataclass(frozen=True)
class Checkpoint:
    network: GPT | Bigram  # fp32, on the CPU, in eval mode
    vocabulary: Vocabulary | None  # without one, the model takes and gives token ids only
    name: str  # what to call it in replies: never a whole path
    hub_id: str | None  # where a client can load the same tokenizer
    vocab_size: int  # the ids that may be sampled: the network's, less its padding rows
    end_ids: tuple[int, ...] = ()  # every id that ends a text
    sampling_defaults: dict[str, float | int] = field(default_factory=dict)  # by the names of /generate's options

    @classmethod
    def of_network(cls, network: GPT | Bigram, tokenizer: str | Path | Tokenizer | None = None) -> "Checkpoint":
        """For a network in memory, which is used as it is. Without a `tokenizer` it gets GPT-2's, if its rows fit."""
        rows = network.config.vocab_size
        if isinstance(tokenizer, Tokenizer):
            vocabulary = tokenizer.vocabulary
        elif tokenizer is not None:
            vocabulary = read_vocabulary(tokenizer)
        elif _fits(_GPT2_TOKENS, rows):
            vocabulary = read_vocabulary(_GPT2)
        else:
            return cls(network, None, "model", None, rows)
        return cls(network, vocabulary, "model", None, min(rows, vocabulary.size), _end_ids(vocabulary))


def load_network(name_or_path: str | Path, heads: int | None = None) -> GPT | Bigram:
    """A copy, where `open_checkpoint` maps the file: the caller may well save over it."""
    return deepcopy(assemble(folders.read(hub.locate(name_or_path)), heads))


def open_checkpoint(
    name_or_path: str | Path, heads: int | None = None, tokenizer: str | Path | None = None, revision: str | None = None
) -> Checkpoint:
    """The network and its tokenizer. `heads` is for files that do not record it; `tokenizer` replaces their own."""
    place = hub.locate(name_or_path)
    contents = folders.read(place)
    network = assemble(contents, heads)
    rows = network.config.vocab_size

    source = place if tokenizer is None else hub.locate(tokenizer)
    vocabulary = _own_vocabulary(place, contents, rows) if tokenizer is None else read_vocabulary(tokenizer)
    if vocabulary is None and _fits(_GPT2_TOKENS, rows):
        source, vocabulary = _GPT2, find_vocabulary(_GPT2)
    if vocabulary is not None and vocabulary.size > rows:
        raise UserError(
            f"The tokenizer of {source} has {vocabulary.size} tokens but the model has only {rows}: "
            "give the one that it was trained with as --tokenizer."
        )
    return Checkpoint(
        network=network,
        vocabulary=vocabulary,
        name=str(name_or_path) if isinstance(place, str) else _last_part(place),
        hub_id=None if vocabulary is None else _hub_id(vocabulary, source),
        vocab_size=rows if vocabulary is None else vocabulary.size,
        end_ids=_end_ids(vocabulary),
    )


def _end_ids(vocabulary: Vocabulary | None) -> tuple[int, ...]:
    return () if vocabulary is None or vocabulary.eos_id is None else (vocabulary.eos_id,)


def _own_vocabulary(place: str | Path, contents: Contents, rows: int) -> Vocabulary | None:
    """Tokenizer files that merely lie beside a checkpoint file may be another model's, so they have to fit."""
    if stored := characters.from_table(contents.settings):
        return stored
    if isinstance(place, str) or place.is_dir():
        return find_vocabulary(place)
    beside = find_vocabulary(place.parent)
    return beside if beside and _fits(beside.size, rows) else None


def _fits(tokens: int, rows: int) -> bool:
    """Whether the rows are these tokens and some padding: 50,257 becomes 50,304, or at most 51,200."""
    return tokens <= rows <= max(1.02 * tokens, tokens + -tokens % 128)


def _last_part(path: Path) -> str:
    return path.resolve().name if path.name in ("", "..") else path.name


def _hub_id(vocabulary: Vocabulary, source: str | Path) -> str | None:
    if isinstance(source, str):
        return source
    unchanged = [token.id for token in vocabulary.added] == [_GPT2_TOKENS - 1] and not vocabulary.add_prefix_space
    return _GPT2 if unchanged and bpe.is_gpt2(vocabulary.pieces, vocabulary.merges) else None
