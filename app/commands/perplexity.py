"""Prints a model's perplexity on a file."""

import json
from itertools import chain, islice
from pathlib import Path
from typing import Any

from app.settings import ModelSettings
from model import LLM
from model.data.documents import stream_documents, tokenize_documents
from model.engine.config import EngineConfig
from model.engine.loader import MOST_PICKS
from model.errors import UserError

# A few windows fill every step, and no prefix comes twice.
SIZES: dict[str, Any] = {"max_batch": 4, "step_tokens": MOST_PICKS, "prefix_tokens": 0}


def report(
    settings: ModelSettings, config: EngineConfig, file: Path, column: str | None, stride: int | None, as_json: bool
) -> None:
    documents = stream_documents(file, column)
    first = list(islice(documents, 1))  # so that a wrong file is reported before the model is loaded
    sizes = {} if config.max_batch or config.step_tokens else SIZES
    with LLM(**vars(settings), **sizes | config.given()) as llm:
        if llm.tokenizer is None:
            raise UserError(f"{llm.info.name} has no tokenizer, so it cannot read text: give it one with --tokenizer.")
        tokens = tokenize_documents(chain(first, documents), llm.tokenizer)
        if len(tokens) < 2:
            raise UserError(f"{file} has {len(tokens)} tokens, and it takes two to predict one.")
        result = llm.perplexity(tokens, stride)
    if as_json:
        print(json.dumps(result._asdict()))
    else:
        counts = f"{result.scored_tokens:,} of {result.tokens:,} tokens"
        print(f"Perplexity {result.perplexity:.2f} (loss {result.loss:.4f}) over {counts}")
