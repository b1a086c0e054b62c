"""Turns the user's flags into the state of a run before its first step. The defaults are here."""

from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from model.checkpoints import Checkpoint, open_checkpoint
from model.checkpoints.assemble import skeleton
from model.checkpoints.generation import end_ids
from model.errors import UserError
from model.machine import free_memory
from model.networks.bigram import Bigram
from model.networks.config import SIZES, Config
from model.networks.gpt2 import GPT
from model.tokenizers.byte_level import END_OF_TEXT
from model.tokenizers.chat_template import Messages, read_template, render_chat, with_template
from model.tokenizers.tokenizer import Tokenizer, Vocabulary, read_vocabulary
from model.training.chat import DEFAULT_TEMPLATE, ChatEncoder, for_chat
from model.training.corpus import Corpus
from model.training.example_corpus import ExampleCorpus
from model.training.recipe import GivenFlags, Recipe, flag
from model.training.state import RunRecord, State
from model.training.texts import TrainingTexts, naming_example

CHARACTERS = "characters"
TINY = Config(context=128, width=128, layers=3, heads=4)
NEW = {"steps": 600, "context": TINY.context}
BIGRAM = NEW | {"learning_rate": 0.1, "weight_decay": 0.0}
TUNING = {"steps": 100, "context": 256, "batch_size": 4, "learning_rate": 1e-4}
EXAMPLES_CONTEXT = 1024  # of a new model. A batch is only as long as its longest example, so room costs little
RATE_BY_WIDTH = 0.4  # a new GPT's learning rate times its width: 3e-3 for tiny, 5e-4 for gpt2

_SHAPE = ("layers", "width", "heads")
_EXCLUDES = {"model": ("bigram", "size", "layers", "width"), "bigram": ("size", *_SHAPE, "dropout")}


def start(flags: GivenFlags, texts: TrainingTexts, device: str, folder: Path) -> tuple[State, Corpus | ExampleCorpus]:
    for name, excluded in _EXCLUDES.items():
        for other in excluded:
            if name in flags and other in flags:
                raise UserError(f"{flag(other)} does not go with {flag(name)}: leave one of them out.")
    template = read_template(Path(flags["chat_template"])) if "chat_template" in flags else None
    if "model" in flags:
        recipe, checkpoint = _pretrained(flags, texts)
    elif "revision" in flags:
        raise UserError("--revision is that of a hub model: give one with --model, or leave it out.")
    else:
        recipe, checkpoint = _new(flags, texts, template)
    vocabulary = checkpoint.vocabulary
    assert vocabulary
    if template:
        vocabulary = with_template(vocabulary, template)
    if texts.has_examples:
        vocabulary = for_chat(vocabulary, checkpoint.end_ids)
    config = checkpoint.network.config
    config = replace(config, vocab_size=max(config.vocab_size, vocabulary.size))
    network = skeleton(Bigram, config) if isinstance(checkpoint.network, Bigram) else skeleton(GPT, config)
    record = RunRecord(
        recipe=recipe,
        config=replace(network.config, dropout=recipe.dropout),
        bigram=isinstance(network, Bigram),
        vocabulary=vocabulary,
        text_digest=texts.digest(),
        has_examples=texts.has_examples,
        generation_config=checkpoint.generation_config,
    )
    # Before the wait for the tokens, and again once the length of the examples is known.
    _check_memory(network, recipe, device, 1 if texts.has_examples else recipe.context)
    corpus = corpus_of(record, texts, folder)
    _check_memory(network, recipe, device, corpus.row_length)
    if recipe.model is None:
        torch.manual_seed(recipe.seed)
        initial = type(network)(network.config).state_dict()
    else:
        initial = checkpoint.network.state_dict()
    weights = {name: _grown(initial[name], parameter.shape) for name, parameter in network.named_parameters()}
    return State(record, weights), corpus


def _grown(weights: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """A token that was added to the vocabulary starts as the mean of the others, and so is about as likely."""
    for dim, size in enumerate(shape):
        if added := size - weights.shape[dim]:
            weights = torch.cat([weights, *[weights.mean(dim, keepdim=True)] * added], dim)
    return weights


def corpus_of(record: RunRecord, texts: TrainingTexts, folder: Path) -> Corpus | ExampleCorpus:
    tokenizer = Tokenizer(record.vocabulary)
    if not record.has_examples:
        return Corpus(texts, tokenizer, record.recipe, folder)
    ends = end_ids([record.generation_config], record.vocabulary, tokenizer.size)
    return ExampleCorpus(texts, ChatEncoder(tokenizer, ends, record.recipe.context), record.recipe, folder)


def _pretrained(flags: GivenFlags, texts: TrainingTexts) -> tuple[Recipe, Checkpoint]:
    if flags.get("tokenizer") == CHARACTERS:
        raise UserError("A trained model cannot take a new character vocabulary: give the file of its own.")
    checkpoint = open_checkpoint(
        flags["model"], flags.get("heads"), flags.get("tokenizer"), flags.get("revision"), keep_classifier=False
    )
    if checkpoint.vocabulary is None:
        raise UserError(f"{checkpoint.name} has no tokenizer, so it cannot read text: give it one with --tokenizer.")
    config = checkpoint.network.config
    defaults: dict[str, Any] = BIGRAM if isinstance(checkpoint.network, Bigram) else TUNING
    context = config.context if texts.has_examples else min(defaults["context"], config.context)
    recipe = Recipe.of({**defaults, "context": context, "dropout": config.dropout, **flags})
    if recipe.context > config.context:
        raise UserError(f"{checkpoint.name} reads at most {config.context} tokens: give a --context within that.")
    return recipe, checkpoint


def _new(flags: GivenFlags, texts: TrainingTexts, template: str | None) -> tuple[Recipe, Checkpoint]:
    """The network is a skeleton: whether it fits in memory is not known yet."""
    size = flags.get("size", "tiny")
    if size not in ("tiny", *SIZES):
        raise UserError(f"There is no --size {size}: choose from tiny, {', '.join(SIZES)}.")
    # With GPT-2's 50,257 tokens, nine tenths of a tiny network's work would be its head.
    tokenizer = flags.get("tokenizer", CHARACTERS if size == "tiny" else "gpt2")
    if tokenizer != CHARACTERS:
        vocabulary = read_vocabulary(tokenizer)
    else:
        vocabulary = _characters_of_examples(texts, template) if texts.has_examples else _characters_of(texts)
    if texts.has_examples:
        flags = {"context": EXAMPLES_CONTEXT, **flags}
    if "bigram" in flags:
        recipe = Recipe.of({**BIGRAM, "tokenizer": tokenizer, **flags})
        return recipe, _untrained(skeleton(Bigram, Bigram.config_for(vocabulary.size)), vocabulary)

    usual = TINY if size == "tiny" else Config.of_size(size)
    shape = {name: flags.get(name, getattr(usual, name)) for name in (*_SHAPE, "context")}
    defaults = {"size": size, "tokenizer": tokenizer, "learning_rate": RATE_BY_WIDTH / shape["width"]}
    recipe = Recipe.of({**NEW, **defaults, **shape, **flags})
    return recipe, _untrained(skeleton(GPT, Config(vocab_size=vocabulary.size, **shape)), vocabulary)


def _untrained(network: GPT | Bigram, vocabulary: Vocabulary) -> Checkpoint:
    return Checkpoint(network, vocabulary, name="a new model", hub_id=None, vocab_size=vocabulary.size)


def _characters_of(texts: TrainingTexts) -> Vocabulary:
    """It has an end-of-text token only if the text will teach its use."""
    characters: set[str] = set()
    needs_end_token = texts.document_count > 1
    for document in chain.from_iterable(texts.inputs()):
        held = ""  # the end of the last part, in which an end-of-text token may begin
        for part in document:
            *ended, rest = (held + part).split(END_OF_TEXT)
            needs_end_token |= bool(ended)
            held = rest[-len(END_OF_TEXT) :]
            characters.update(*ended, rest.removesuffix(held))
        characters.update(held)
    return Vocabulary.of_characters(sorted(characters), END_OF_TEXT if needs_end_token else None)


def _characters_of_examples(texts: TrainingTexts, template: str | None) -> Vocabulary:
    """With those that the template adds. The default template's are all there, so that any role can be served."""
    renderer = with_template(Vocabulary.of_characters([], END_OF_TEXT), template or DEFAULT_TEMPLATE)
    characters: set[str] = set()

    def add(messages: Messages) -> None:
        rendered = render_chat(renderer, messages, add_generation_prompt=True)
        for text in (rendered, *(message["content"] for message in messages)):
            characters.update(text.replace(END_OF_TEXT, ""))

    if template is None:
        add([{"role": role, "content": ""} for role in ("system", "user", "assistant")])
    for path, _, examples in texts.examples():
        for example in examples:
            with naming_example(example, path):
                add(example.messages)
    return Vocabulary.of_characters(sorted(characters), END_OF_TEXT)


def _check_memory(network: GPT | Bigram, recipe: Recipe, device: str, row_length: int) -> None:
    """An estimate from below. A host that runs out kills the process without a word, where CUDA raises an error."""
    config = network.config
    floats = 2 * network.parameter_count()
    if device == "cpu":  # gradients and AdamW's two moments, and what the backward pass keeps of each token
        per_token = 16 * config.layers * config.width + 3 * config.vocab_size
        floats = 2 * floats + recipe.batch_size * row_length * per_token
    if 4 * floats > (free := free_memory()):
        smaller = "vocabulary (--tokenizer characters)" if isinstance(network, Bigram) else "model or --context"
        raise UserError(
            f"This run needs at least {4 * floats / 1e9:.1f} GB of memory and {free / 1e9:.1f} GB is free: "
            f"choose a smaller {smaller}, or a smaller --batch-size."
        )
