"""Reads and writes Hugging Face tokenizer files.

transformers decides what the files mean. Importing it takes seconds, so its answer is cached by their contents.
"""

import hashlib
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import tokenizers

from model.errors import UserError, first_sentence
from model.files import Folder, cache_folder, json_bytes, read_bytes, read_text, write_bytes
from model.tokenizers.byte_level import END_OF_TEXT
from model.tokenizers.vocabulary import Vocabulary

DEFINITION = "tokenizer.json"
SETTINGS = "tokenizer_config.json"
WORDPIECE = "vocab.txt"
SENTENCEPIECE = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "sentencepiece.model")

_BESIDE = (SETTINGS, "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_AS_DEFINED = "PreTrainedTokenizerFast"  # the class that takes tokenizer.json as it is, in every release
_CACHE_FORMAT = 2  # goes up whenever the same files are read as another Vocabulary

Files = dict[str, bytes]  # by the names that transformers looks for


def read(folder: Folder, names: dict[str, str]) -> Vocabulary:
    """`names` are those of the files that hold the tokens: for each one that transformers knows, the folder's own."""
    main = folder.child(next(iter(names.values())))
    names = names | {name: name for name in _BESIDE if folder.has(name)}
    files = {usual: _contents(folder.file(name), usual) for usual, name in names.items()}
    settings = folder.json(SETTINGS)
    if "auto_map" in settings:
        raise UserError(
            f"The tokenizer of {folder} is a program of its own, which is never run: "
            "give a tokenizer.json that does the same as `tokenizer`."
        )
    model_settings = {} if settings.get("tokenizer_class") else _model_settings(folder)
    if cached := _from_cache(entry := _cache_entry(files, model_settings)):
        return cached
    try:
        vocabulary = _read_with_transformers(files, model_settings, settings)
    except Exception as error:  # transformers, tokenizers and sentencepiece share no narrower class
        named = (settings | model_settings).get("tokenizer_class") or "tokenizer"
        raise UserError(
            f"{main} and the files beside it cannot be read as a {named} ({first_sentence(error)}): "
            "replace them, or give another `tokenizer`."
        ) from error
    _to_cache(entry, vocabulary)
    return vocabulary


def write(vocabulary: Vocabulary, folder: Path) -> None:
    """Writes tokenizer.json and tokenizer_config.json."""
    settings = {
        "tokenizer_class": _AS_DEFINED,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "split_special_tokens": vocabulary.split_special_tokens,
        **vocabulary.special_tokens,
        **({"chat_template": vocabulary.chat_template} if vocabulary.chat_template else {}),
    }
    files = {DEFINITION: vocabulary.definition.encode(), SETTINGS: json_bytes(settings)}
    for name, data in files.items():
        write_bytes(folder / name, data)
    if not (entry := _cache_entry(files, {})).exists():  # so that even the folder's first start is quick
        whole = tokenizers.Tokenizer.from_str(vocabulary.definition)  # `vocabulary` may be cut to a model's rows
        options = (vocabulary.special_tokens, vocabulary.chat_template, vocabulary.split_special_tokens)
        _to_cache(entry, Vocabulary.of(whole, *options))


def _contents(path: Path, usual_name: str) -> bytes:
    """Text loses the byte-order mark and the line ends that an editor on Windows gives it."""
    if usual_name in SENTENCEPIECE:
        return read_bytes(path)
    text = read_text(path)
    if usual_name == "merges.txt":  # in which the library allows no blank line or stray space
        text = "\n".join(filter(None, (line.strip(" \t") for line in text.split("\n"))))
    return text.encode()


def _model_settings(folder: Folder) -> dict[str, str]:
    """What transformers goes by in config.json, when the tokenizer's own settings name no class."""
    config = folder.json("config.json")
    return {key: config[key] for key in ("model_type", "tokenizer_class") if isinstance(config.get(key), str)}


def _class_for(files: Files, named: str | None, model_type: str | None) -> str | None:
    """The tokenizer class that is `named`, else one that suits the files, or None for the model type's own.

    GPT-2's class rebuilds any tokenizer.json as byte-level BPE, so one of another kind is taken as it is.
    """
    if named is None and model_type not in (None, "gpt2", "bigram"):
        return None
    if named is not None and not (named.startswith("GPT2Tokenizer") and DEFINITION in files):
        return named
    if DEFINITION in files:
        definition = tokenizers.Tokenizer.from_buffer(files[DEFINITION])
        is_bpe = isinstance(definition.model, tokenizers.models.BPE)
        is_byte_level = is_bpe and "ByteLevel" in repr(definition.pre_tokenizer)
        return "GPT2Tokenizer" if is_byte_level and (named or model_type == "gpt2") else _AS_DEFINED
    if WORDPIECE in files:
        return "BertTokenizer"
    return "GPT2Tokenizer" if "merges.txt" in files else _AS_DEFINED


def _read_with_transformers(files: Files, model_settings: dict[str, str], settings: dict[str, Any]) -> Vocabulary:
    from transformers import AutoTokenizer

    model_type = model_settings.get("model_type")
    named = settings.get("tokenizer_class") or model_settings.get("tokenizer_class")
    chosen = _class_for(files, named, model_type)
    staged = files | {
        SETTINGS: json_bytes(settings | {"tokenizer_class": chosen}),
        "config.json": json_bytes({} if chosen else {"model_type": model_type}),
    }
    for name in files.keys() & SENTENCEPIECE:  # each class looks for it under a name of its own
        staged |= dict.fromkeys(SENTENCEPIECE, files[name])
    with TemporaryDirectory() as folder:
        for name, data in staged.items():
            Path(folder, name).write_bytes(data)
        theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    if not hasattr(theirs, "backend_tokenizer"):
        raise ValueError(f"a {type(theirs).__name__} does not run on the tokenizers library")
    tokenizer = theirs.backend_tokenizer
    if tokenizer.get_vocab_size(with_added_tokens=False) <= len(theirs.all_special_ids) and DEFINITION not in files:
        raise ValueError(f"transformers finds no tokens in them for a {chosen}")

    special_tokens = {role: token for role, token in theirs.special_tokens_map.items() if isinstance(token, str)}
    if chosen != named and "eos_token" not in special_tokens and tokenizer.token_to_id(END_OF_TEXT) is not None:
        tokenizer.add_special_tokens([END_OF_TEXT])
        special_tokens = dict.fromkeys(("bos_token", "eos_token", "unk_token"), END_OF_TEXT) | special_tokens
    template = theirs.chat_template
    if isinstance(template, dict):  # several, by name
        template = template.get("default")
    return Vocabulary.of(tokenizer, special_tokens, template, bool(theirs.split_special_tokens))


def _cache_entry(files: Files, model_settings: dict[str, str]) -> Path:
    key = msgspec.msgpack.encode((_CACHE_FORMAT, version("transformers"), files, model_settings), order="sorted")
    return cache_folder() / "tokenizers" / f"{hashlib.sha256(key).hexdigest()}.msgpack"


def _from_cache(entry: Path) -> Vocabulary | None:
    try:
        return msgspec.msgpack.decode(entry.read_bytes(), type=Vocabulary)
    except (OSError, ValueError, msgspec.DecodeError):
        return None


def _to_cache(entry: Path, vocabulary: Vocabulary) -> None:
    with suppress(UserError):  # a read-only or full cache only makes the next start slower
        write_bytes(entry, msgspec.msgpack.encode(vocabulary))
