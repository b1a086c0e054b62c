"""Hugging Face tokenizer files: tokenizer.json, or vocab.json with merges.txt, and the settings beside them."""

from pathlib import Path
from typing import Any

import msgspec

from model.errors import UserError
from model.files import read_json, read_text, write_json
from model.tokenizers import bpe
from model.tokenizers.vocabulary import AddedToken, Vocabulary

SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")
END_OF_TEXT = "<|endoftext|>"

Json = dict[str, Any]


def read_pair(vocab: Path, merges: Path) -> Vocabulary:
    lines = [line for line in read_text(merges).split("\n") if line.strip() and not line.startswith("#version")]
    if not lines:
        raise UserError(f"{merges} holds no merges: copy or download it again.")
    model = {"vocab": read_json(vocab, dict[str, int]), "merges": lines}
    return read_description({"model": model, "pre_tokenizer": {"type": "ByteLevel"}}, merges)


def read_description(description: Json, path: Path) -> Vocabulary:
    """`description` has the form of tokenizer.json and comes from `path`."""
    try:
        return _read(description, _settings(path.parent), path)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(
            f"{path} and the tokenizer files beside it are damaged or do not belong together "
            f"({type(error).__name__}: {error}): replace them, or give another --tokenizer."
        ) from error


def _read(description: Json, settings: Json, path: Path) -> Vocabulary:
    if feature := _unsupported(description, settings):
        raise _refusal(path, feature)
    splitter = _only_step(description.get("pre_tokenizer"))
    ids: dict[str, int] = description["model"]["vocab"]
    special_tokens = _special_tokens(settings, ids)
    added = _added_tokens(description, settings, special_tokens)
    if any(token.single_word for token in added):
        raise _refusal(path, "added tokens that match whole words only")
    if any(token.rstrip for token in added) and any(token.content[0].isspace() for token in added):
        raise _refusal(path, "added tokens that swallow one another's white space")

    by_id = {token.id: token.content.encode() for token in added}
    by_id |= {index: bpe.unspell(token) if splitter else token.encode() for token, index in ids.items()}
    if len(by_id) != len(ids.keys() | {token.content for token in added}) or max(by_id) != len(by_id) - 1:
        raise _refusal(path, "token ids with gaps or repeats")
    pieces = [by_id[index] for index in range(len(by_id))]
    pairs = (merge.split() if isinstance(merge, str) else merge for merge in description["model"]["merges"])
    merges = [(ids[left], ids[right]) for left, right in pairs]
    made = {pieces[left] + pieces[right] for left, right in merges}
    if unknown := made.difference(pieces):
        raise KeyError(bpe.spell(min(unknown)))

    add_prefix_space = settings.get("add_prefix_space", False)
    if splitter and not str(settings.get("tokenizer_class")).startswith("GPT2"):  # that class goes by its settings
        add_prefix_space = splitter.get("add_prefix_space", add_prefix_space)
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    return Vocabulary(
        kind="bpe" if splitter else "characters",
        pieces=pieces,
        merges=bpe.reachable_merges(pieces, merges),
        added=added,
        special_tokens=special_tokens,
        add_prefix_space=bool(splitter and add_prefix_space),
        chat_template=template,
    )


def _refusal(path: Path, feature: str) -> UserError:
    return UserError(
        f"The tokenizer of {path} has {feature}, which cannot be reproduced exactly: "
        "give a byte-level BPE or character vocabulary with --tokenizer."
    )


def _settings(folder: Path) -> Json:
    """tokenizer_config.json, with what other releases of transformers keep in files of their own."""
    config, roles, added, template = (folder / name for name in SETTINGS_FILES)
    settings: Json = read_json(config) if config.exists() else {}
    if "added_tokens_decoder" not in settings:
        settings |= read_json(roles) if roles.exists() else {}
        settings["older_added_tokens"] = read_json(added, dict[str, int]) if added.exists() else {}
    if template.exists():
        settings["chat_template"] = read_text(template)
    return settings


def _only_step(stage: Json | None) -> Json:
    """A stage of the pipeline, out of its wrapping if it is a sequence of one step or none."""
    if stage and stage["type"] == "Sequence":
        steps = next(value for value in stage.values() if isinstance(value, list))
        if len(steps) < 2:
            return _only_step(steps[0] if steps else None)
    return stage or {}


def _unsupported(description: Json, settings: Json) -> str | None:
    """The first thing that makes this neither GPT-2's kind of tokenizer nor a list of characters."""
    model = description["model"]
    normalizer, splitter, finisher, decoder = (
        _only_step(description.get(stage)) for stage in ("normalizer", "pre_tokenizer", "post_processor", "decoder")
    )
    if model.get("type", "BPE") != "BPE" or "merges" not in model:
        return f"a {model.get('type', 'non-BPE')} model"
    if normalizer:
        return f"a normalizer ({normalizer['type']})"
    if (splitter or model["merges"]) and (splitter.get("type") != "ByteLevel" or not splitter.get("use_regex", True)):
        return "another way of splitting words than GPT-2's"
    if decoder and decoder["type"] != ("ByteLevel" if splitter else "Fuse"):
        return f"a {decoder['type']} decoder"
    is_bare_template = finisher.get("type") == "TemplateProcessing" and len(finisher["single"]) == 1
    if finisher and finisher["type"] != "ByteLevel" and not is_bare_template:
        return "a post-processor that puts tokens around the text"
    options = ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback", "ignore_merges")
    switches = ("add_bos_token", "add_eos_token", "split_special_tokens", "do_lower_case", "auto_map")
    chosen = [name for name in options if model.get(name)] + [name for name in switches if settings.get(name)]
    return f"the option {chosen[0]}" if chosen else None


def _as_entry(token: str | Json) -> Json:
    return {"content": token} if isinstance(token, str) else token


def _special_tokens(settings: Json, ids: dict[str, int]) -> dict[str, str]:
    defaults = dict.fromkeys(("bos_token", "eos_token", "unk_token"), END_OF_TEXT) if END_OF_TEXT in ids else {}
    return {role: _as_entry(token)["content"] for role in ROLES if (token := settings.get(role, defaults.get(role)))}


def _added_tokens(description: Json, settings: Json, special_tokens: dict[str, str]) -> list[AddedToken]:
    """Gathers them from every place that transformers does. A special token that has no id yet gets the next."""
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    named = [value for name, value in settings.items() if name.endswith("_token") and isinstance(value, str | dict)]
    named += [*special_tokens.values(), *(extra.values() if isinstance(extra, dict) else extra)]
    special = {entry["content"]: entry for entry in map(_as_entry, reversed(named)) if entry["content"]}

    older = settings.get("older_added_tokens", {})
    listed = [{"id": index, "content": text, "normalized": text not in special} for text, index in older.items()]
    listed += description.get("added_tokens", [])
    listed += [{**entry, "id": int(index)} for index, entry in settings.get("added_tokens_decoder", {}).items()]
    entries = {entry["content"]: entry for entry in listed}
    ids = description["model"]["vocab"] | {text: entry["id"] for text, entry in entries.items()}
    for text in dict.fromkeys(_as_entry(token)["content"] for token in named):
        if text:
            entries[text] = {"id": ids.setdefault(text, len(ids)), **entries.get(text, special[text]), "special": True}
    return sorted(msgspec.convert(list(entries.values()), list[AddedToken]), key=lambda token: token.id)


def write(vocabulary: Vocabulary, folder: Path) -> None:
    """Writes tokenizer.json and tokenizer_config.json."""
    is_bpe = vocabulary.kind == "bpe"
    names = [bpe.spell(piece) if is_bpe else piece.decode() for piece in vocabulary.pieces]
    for token in vocabulary.added:
        names[token.id] = token.content
    byte_level = {"type": "ByteLevel", "add_prefix_space": vocabulary.add_prefix_space, "trim_offsets": True}
    description = {
        "version": "1.0",
        "added_tokens": vocabulary.added,
        "pre_tokenizer": byte_level if is_bpe else None,
        "decoder": byte_level if is_bpe else {"type": "Fuse"},
        "model": {
            "type": "BPE",
            "vocab": {name: index for index, name in enumerate(names)},
            "merges": [f"{names[left]} {names[right]}" for left, right in vocabulary.merges],
        },
    }
    settings = {
        "tokenizer_class": "GPT2Tokenizer" if is_bpe else "PreTrainedTokenizerFast",
        "add_prefix_space": vocabulary.add_prefix_space,
        "clean_up_tokenization_spaces": False,
        **{role: vocabulary.special_tokens.get(role) for role in ROLES},
        **({"chat_template": vocabulary.chat_template} if vocabulary.chat_template else {}),
    }
    write_json(folder / "tokenizer_config.json", settings)
    write_json(folder / "tokenizer.json", description)
