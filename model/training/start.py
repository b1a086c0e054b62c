"""Turns the user's choices into the state of a run before its first step. The defaults are here."""

from dataclasses import replace
from typing import Any

import torch

from model.checkpoints import open_checkpoint
from model.checkpoints.assemble import skeleton
from model.errors import UserError
from model.machine import free_memory
from model.networks.bigram import Bigram
from model.networks.config import SIZES, Config
from model.networks.gpt2 import GPT
from model.tokenizers.huggingface import END_OF_TEXT
from model.tokenizers.tokenizer import Vocabulary, read_vocabulary
from model.training.corpus import Files, digest_of
from model.training.recipe import Choices, Recipe, flag
from model.training.state import Record, State

CHARACTERS = "characters"
TINY = Config(context=128, width=128, layers=3, heads=4)
NEW = {"steps": 600, "context": TINY.context}
BIGRAM = NEW | {"learning_rate": 0.1, "weight_decay": 0.0}
TUNING = {"steps": 100, "context": 256, "batch_size": 4, "learning_rate": 1e-4}
RATE_BY_WIDTH = 0.4  # a new GPT's learning rate times its width: 3e-3 for tiny, 5e-4 for gpt2

_SHAPE = ("layers", "width", "heads")
_EXCLUDES = {"model": ("bigram", "size", "layers", "width"), "bigram": ("size", *_SHAPE, "dropout")}


def start(choices: Choices, files: Files, device: str) -> State:
    for name, excluded in _EXCLUDES.items():
        for other in excluded:
            if name in choices and other in choices:
                raise UserError(f"{flag(other)} does not go with {flag(name)}: leave one of them out.")
    recipe, network, vocabulary = (_pretrained if "model" in choices else _new)(choices, files)
    _check_memory(network, recipe, device)
    if recipe.model is None:
        torch.manual_seed(recipe.seed)
        network = type(network)(network.config)
    record = Record(
        recipe=recipe,
        config=replace(network.config, dropout=recipe.dropout),
        bigram=isinstance(network, Bigram),
        vocabulary=vocabulary,
        text_digest=digest_of(files),
    )
    return State(record, {name: parameter.detach() for name, parameter in network.named_parameters()})


def _pretrained(choices: Choices, files: Files) -> tuple[Recipe, GPT | Bigram, Vocabulary]:
    if choices.get("tokenizer") == CHARACTERS:
        raise UserError("A trained model cannot take a new character vocabulary: give the file of its own.")
    checkpoint = open_checkpoint(choices["model"], choices.get("heads"), choices.get("tokenizer"))
    if checkpoint.vocabulary is None:
        raise UserError(f"{checkpoint.name} has no tokenizer, so it cannot read text: give it one with --tokenizer.")
    config = checkpoint.network.config
    defaults: dict[str, Any] = BIGRAM if isinstance(checkpoint.network, Bigram) else TUNING
    context = min(defaults["context"], config.context)
    recipe = Recipe.of({**defaults, "context": context, "dropout": config.dropout, **choices})
    if recipe.context > config.context:
        raise UserError(f"{checkpoint.name} reads at most {config.context} tokens: give a --context within that.")
    return recipe, checkpoint.network, checkpoint.vocabulary


def _new(choices: Choices, files: Files) -> tuple[Recipe, GPT | Bigram, Vocabulary]:
    """The network is a skeleton: whether it fits in memory is not known yet."""
    size = choices.get("size", "tiny")
    if size not in ("tiny", *SIZES):
        raise UserError(f"There is no --size {size}: choose from tiny, {', '.join(SIZES)}.")
    # With GPT-2's 50,257 tokens, nine tenths of a tiny network's work would be its head.
    tokenizer = choices.get("tokenizer", CHARACTERS if size == "tiny" else "gpt2")
    vocabulary = _characters_of(files) if tokenizer == CHARACTERS else read_vocabulary(tokenizer)
    if "bigram" in choices:
        recipe = Recipe.of({**BIGRAM, "tokenizer": tokenizer, **choices})
        return recipe, skeleton(Bigram, Bigram.config_for(vocabulary.size)), vocabulary

    usual = TINY if size == "tiny" else Config.of_size(size)
    shape = {name: choices.get(name, getattr(usual, name)) for name in (*_SHAPE, "context")}
    defaults = {"size": size, "tokenizer": tokenizer, "learning_rate": RATE_BY_WIDTH / shape["width"]}
    recipe = Recipe.of({**NEW, **defaults, **shape, **choices})
    return recipe, skeleton(GPT, Config(vocab_size=vocabulary.size, **shape)), vocabulary


def _characters_of(files: Files) -> Vocabulary:
    """It has an end-of-text token only if the text will teach its use."""
    documents = [document for documents in files for document in documents]
    text = "".join(documents).encode(errors="ignore").decode()  # the tokenizer reports broken surrogate pairs
    return Vocabulary.of_text(text, END_OF_TEXT if len(documents) > 1 or END_OF_TEXT in text else None)


def _check_memory(network: GPT | Bigram, recipe: Recipe, device: str) -> None:
    """An estimate from below. A host that runs out kills the process without a word, where CUDA raises an error."""
    config, floats = network.config, 2 * network.parameter_count()
    if device == "cpu":  # gradients and AdamW's two moments, and what the backward pass keeps of each token
        per_token = 16 * config.layers * config.width + 3 * config.vocab_size
        floats = 2 * floats + recipe.batch_size * recipe.context * per_token
    if 4 * floats > (free := free_memory()):
        smaller = "vocabulary (--tokenizer characters)" if isinstance(network, Bigram) else "model or --context"
        raise UserError(
            f"This run needs at least {4 * floats / 1e9:.1f} GB of memory and {free / 1e9:.1f} GB is free: "
            f"choose a smaller {smaller}, or a smaller --batch-size."
        )
