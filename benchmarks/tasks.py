"""Scores, embeddings, classes and batches of prompts, each through every interface that has it."""

import contextlib
import json
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from transformers import GPT2ForSequenceClassification

from app.commands.launch import COMMAND
from benchmarks.common import SENTENCES, Table, medians, post, seconds, serving
from model import LLM
from model.hub import REPOSITORIES

TEXTS = SENTENCES[:256]
CONTEXT = " ".join(SENTENCES[-40:])
GENERATING: dict[str, Any] = {"max_tokens": 8, "ignore_eos": True, "seed": 1}
SCORING: dict[str, dict[str, Any]] = {
    "Scores of texts": {},
    "Scores of words": {"detail": "words"},
    "Scores of tokens": {"detail": "tokens"},
    "Scores after one context of 40 sentences": {"context": CONTEXT, "separator": " "},
}

Work = Callable[[], object]


def command(name: str, texts: list[str], **options: Any) -> Work:
    flags = [f"--{key.replace('_', '-')}" + ("" if value is True else f"={value}") for key, value in options.items()]

    def work() -> None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "in.json").write_text(json.dumps(texts))
            arguments = [*COMMAND, name, f"{folder}/in.json", f"--out={folder}/out.jsonl", *flags]
            subprocess.run(arguments, check=True, capture_output=True)

    return work


def row(name: str, in_python: Work, over_http: Work, as_command: Work | None = None) -> list[str]:
    """A command runs once, and the others three times."""
    times = [f"{median:.2f}" for median in medians(in_python, over_http)]
    return [name, *times, f"{seconds(as_command):.1f}" if as_command else ""]


def run() -> Table:
    yield [f"Seconds for {len(TEXTS)} sentences", "Library", "HTTP", "Command"]
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        GPT2ForSequenceClassification.from_pretrained(REPOSITORIES["gpt2"]).save_pretrained(folder)
        llm = stack.enter_context(LLM("gpt2"))
        classifier = stack.enter_context(LLM(folder))
        _, http = stack.enter_context(serving("gpt2", f"classifier={folder}"))
        clients = stack.enter_context(ThreadPoolExecutor(llm.info.max_batch))

        yield ["Starting, and one record", "", "", f"{seconds(command('score', TEXTS[:1])):.1f}"]
        for name, options in SCORING.items():
            in_python = partial(llm.score, TEXTS, progress=False, **options)
            yield row(
                name,
                in_python,
                partial(post, http, "/score", text=TEXTS, **options),
                command("score", TEXTS, **options),
            )
        yield row(
            "8 new tokens after each",
            partial(llm.generate, TEXTS, progress=False, **GENERATING),
            lambda: list(clients.map(lambda text: post(http, "/generate", prompt=text, **GENERATING), TEXTS)),
            command("batch", TEXTS, **GENERATING),
        )
        yield row(
            "Embeddings",
            partial(llm.embed, TEXTS, progress=False),
            partial(post, http, "/v1/embeddings", input=TEXTS, encoding_format="base64"),
        )
        # The prefix cache is smaller than the texts, so a later round finds none of them there.
        yield row(
            "Classes",
            partial(classifier.classify, TEXTS, progress=False),
            partial(post, http, "/classify", model="classifier", input=TEXTS),
        )
