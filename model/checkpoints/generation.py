"""A checkpoint's own settings for generating: the ids that end a text, and its sampling defaults."""

import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from model.errors import UserError
from model.files import Folder
from model.tokenizers.byte_level import GPT2_TOKENS
from model.tokenizers.vocabulary import Vocabulary

GENERATION_CONFIG = "generation_config.json"

# transformers' name: /generate's
_OPTIONS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "typical_p": "typical_p",
    "repetition_penalty": "repetition_penalty",
    "no_repeat_ngram_size": "no_repeat_ngram_size",
    "min_new_tokens": "min_tokens",
    "max_new_tokens": "max_tokens",
}
# Settings that change what transformers generates and are not applied here, each with the value that means off.
_NOT_APPLIED = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "stop_strings": [],
}


def read_config(folders: Iterable[Folder]) -> dict[str, Any]:
    """The first generation_config.json in these folders."""
    return next((folder.json(GENERATION_CONFIG) for folder in folders if folder.has(GENERATION_CONFIG)), {})


def end_ids(configs: Iterable[Mapping[str, Any]], vocabulary: Vocabulary | None, vocab_size: int) -> tuple[int, ...]:
    """The tokenizer's end-of-text token, and every `eos_token_id` of the configs that the model can draw."""
    ids = [] if vocabulary is None else [vocabulary.eos_id]
    for config in configs:
        stated = config.get("eos_token_id")
        try:
            ids += msgspec.convert(stated if isinstance(stated, list) else [stated], list[int | None], strict=False)
        except msgspec.ValidationError:
            raise UserError(f"The model's eos_token_id is {stated!r:.40}: make it an id, or a list of ids.") from None
    usable = [index for index in ids if index is not None and 0 <= index < vocab_size]
    return tuple(index for index in dict.fromkeys(usable) if not _is_leftover_default(index, vocabulary))


def _is_leftover_default(index: int, vocabulary: Vocabulary | None) -> bool:
    """transformers writes GPT-2's end id into every config, even where that id is an ordinary word."""
    if index != GPT2_TOKENS - 1 or vocabulary is None:
        return False
    return all(token.id != index for token in vocabulary.added)


def sampling_defaults(config: Mapping[str, Any], origin: str) -> dict[str, float | int]:
    """The values that a generation_config.json states, by the names of /generate's options."""
    defaults: dict[str, float | int] = {}
    for theirs, ours in _OPTIONS.items():
        value = config.get(theirs)
        if value is None:
            continue
        if type(value) not in (int, float) or not math.isfinite(value):
            raise UserError(f"The {GENERATION_CONFIG} of {origin} gives {theirs} as {value!r}: make it a number.")
        defaults[ours] = int(value) if value == int(value) else value  # some tools write 40 as 40.0
    if config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    if ignored := [name for name, off in _NOT_APPLIED.items() if config.get(name) not in (None, off)]:
        message = "The %s of %s sets %s, which is not applied to requests."
        logging.getLogger("gpt2").warning(message, GENERATION_CONFIG, origin, ", ".join(ignored))
    return defaults


def to_save(config: dict[str, Any], ids: tuple[int, ...], vocabulary: Vocabulary | None) -> dict[str, Any]:
    """The file as it was, with the end ids from everywhere. Empty if there was none and the tokenizer says it all."""
    if not ids or (not config and vocabulary is not None and ids == (vocabulary.eos_id,)):
        return config
    # `_from_model_config` would tell transformers to prefer config.json, which holds one end id.
    kept = {name: value for name, value in config.items() if name != "_from_model_config"}
    return kept | {"eos_token_id": ids[0] if len(ids) == 1 else list(ids)}
