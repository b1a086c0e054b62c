"""Which models a server is asked to serve, and loading them."""

import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from app.logs import log
from app.settings import ServerSettings
from model.engine.config import EngineConfig
from model.engine.stats import Stats
from model.errors import UserError
from model.tokenizers.chat_template import read_template, with_template

if TYPE_CHECKING:
    from model.engine.engine import Engine

_NAMED = re.compile(r"(\w[\w.:/-]*)=(.+)", re.DOTALL)


class ModelArgument(NamedTuple):
    name: str | None  # if it was given one
    place: str


def _exists(path: str) -> bool:
    try:
        return Path(path).expanduser().exists()
    except (OSError, RuntimeError):  # too long for a path, or in the home of a user who is not there
        return False


def parse_models(settings: ServerSettings, config: EngineConfig) -> list[ModelArgument]:
    """Each is PLACE or NAME=PLACE. A path that exists is a path, even with `=` in it, as Lightning's have."""
    arguments = settings.model or ["gpt2"]
    if len(arguments) > 1 and _exists(" ".join(arguments)):  # GPT2_MODEL is split at its spaces
        arguments = [" ".join(arguments)]
    models = []
    for argument in arguments:
        named = None if _exists(argument) else _NAMED.fullmatch(argument)
        models.append(ModelArgument(named[1], named[2]) if named else ModelArgument(None, argument))
    if len(models) > 1:
        for flag, value in {
            "heads": config.heads,
            "tokenizer": settings.tokenizer,
            "revision": settings.revision,
        }.items():
            if value is not None:
                raise UserError(f"--{flag} describes one model: `gpt2-server export` it first, and serve that folder.")
        if config.labels or config.input_length is not None:
            raise UserError(
                "--labels and --input-length describe one model: put id2label and input_length in its config.json."
            )
    return models


def open_engines(settings: ServerSettings, config: EngineConfig, stats: list[Stats]) -> list["Engine"]:
    from model.checkpoints import open_checkpoint
    from model.engine.loader import open_engine

    engines: list[Engine] = []
    models = parse_models(settings, config)
    template = read_template(settings.chat_template) if settings.chat_template else None
    for number, (name, place) in enumerate(models):
        checkpoint = open_checkpoint(place, config.heads, settings.tokenizer, settings.revision)
        checkpoint = replace(checkpoint, name=name or checkpoint.name)
        if template and checkpoint.vocabulary:
            checkpoint = replace(checkpoint, vocabulary=with_template(checkpoint.vocabulary, template))
        if any(engine.model.name == checkpoint.name for engine in engines):
            raise UserError(f"Two models are called {checkpoint.name}: name one of them, as in other={place}.")
        engine = open_engine(checkpoint, config, stats[number], later_models=len(models) - number - 1)
        engine.model.share_vocabulary([earlier.model for earlier in engines])
        engines.append(engine)

        model = engine.model
        log.info("Loaded %s on %s (%s).", model.name, model.device, model.backend)
        if model.sampling_defaults:
            stated = ", ".join(f"{name}={value}" for name, value in model.sampling_defaults.items())
            log.info("Its generation_config.json sets these defaults: %s.", stated)
        if not model.vocabulary:
            log.warning("%s has no tokenizer, so prompts must be token ids. --tokenizer gives it one.", model.name)
    return engines
