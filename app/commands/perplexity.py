"""Scores a text through the engine, in overlapping or adjoining windows."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.progress import track

from app.engine.engine import Engine
from app.engine.messages import Options, Prompt, Submit
from app.engine.setup import MOST_PICKS, open_engine
from app.settings import EngineSettings, ModelSettings
from model.backends.step import Ints
from model.data.documents import read_documents, tokenize_documents
from model.errors import UserError
from model.tokenizers.tokenizer import Tokenizer

AT_ONCE = 4  # windows: enough to fill every step


def windows(length: int, context: int, stride: int) -> Iterator[tuple[int, int, int]]:
    """(start, first scored, end). No token is scored twice, and nothing predicts the first of a window."""
    scored = 0
    for start in range(0, length, stride):
        first, end = max(scored, start + 1), min(start + context, length)
        if first < end:
            yield start, first, end
        scored = end


def logprobs(engine: Engine, tokens: Ints, spans: list[tuple[int, int, int]]) -> Iterator[float]:
    waiting = list(enumerate(spans))[::-1]
    while waiting or engine.busy:
        while waiting and len(engine.sequences) < AT_ONCE:
            number, (start, first, end) = waiting.pop()
            prompt = Prompt(tokens[start:end].tolist(), score_from=first - start)
            engine.submit(0, Submit(number, [prompt], Options(max_tokens=0, prompt_logprobs=0)))
        for update in engine.advance().values():
            yield from (score.logprob for _, score in update.prompt_scores)


def report(settings: ModelSettings, file: Path, stride: int | None, as_json: bool) -> None:
    documents = read_documents(file)
    engine, info = open_engine(EngineSettings.of(settings, max_batch=AT_ONCE, step_tokens=MOST_PICKS, prefix_tokens=0))
    if info.vocabulary is None:
        raise UserError(f"{info.name} has no tokenizer, so it cannot read text: give it one with --tokenizer.")
    if stride and stride > info.context:
        raise UserError(f"A --stride of {stride} would skip text: this model's context is {info.context}.")
    tokens = tokenize_documents(documents, Tokenizer(info.vocabulary))
    spans = list(windows(len(tokens), info.context, stride or info.context))
    if not spans:
        raise UserError(f"{file} has {len(tokens)} tokens, and it takes two to predict one.")

    scored, console = sum(end - first for _, first, end in spans), Console(stderr=True)
    progress = track(
        logprobs(engine, tokens, spans), "Scoring", scored, console=console, disable=not console.is_terminal
    )
    loss = -math.fsum(progress) / scored
    perplexity = math.exp(min(loss, 700))
    if as_json:
        print(json.dumps({"perplexity": perplexity, "tokens": len(tokens), "scored_tokens": scored, "loss": loss}))
    else:
        print(f"Perplexity {perplexity:.2f} (loss {loss:.4f}) over {scored:,} of {len(tokens):,} tokens")
