"""Continues one prompt in the terminal."""

import json

import msgspec

from app.settings import ModelSettings
from model import LLM, SamplingParams
from model.engine.config import DEFAULT_SIZES, EngineConfig
from model.errors import UserError


def generate(settings: ModelSettings, config: EngineConfig, prompt: str, params: SamplingParams, as_json: bool) -> None:
    if params.logprobs is not None and not as_json:
        raise UserError("`logprobs` are printed only with `json`.")
    samples = params.samples
    sequences = max(samples, params.num_beams)
    max_batch = min(sequences, config.step_tokens or DEFAULT_SIZES["cpu"].max_batch)  # a small engine starts sooner
    config = config.model_copy(update={"max_batch": config.max_batch or max_batch})
    with LLM(**vars(settings), **config.given()) as llm:
        if as_json:
            print(json.dumps(msgspec.to_builtins(llm.generate(prompt, params).as_reply())))
        elif samples > 1:
            choices = llm.generate(prompt, params, echo=False).choices
            print(*(prompt + choice.text for choice in choices), sep="\n\n")
        else:
            events = llm.stream(prompt, params, echo=False)
            print(prompt, end="", flush=True)
            for event in events:
                print(event.text, end="", flush=True)
            print()
