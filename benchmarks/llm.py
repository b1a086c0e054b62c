"""`LLM` beside the server over HTTP and transformers' batched `generate`, each on new random prompts."""

from collections.abc import Iterator
from typing import Any

import torch
from transformers import GPT2LMHeadModel

from benchmarks.common import Table, medians, post, random_ids, serving
from model import LLM
from model.hub import REPOSITORIES

CASES = {  # prompts, their tokens, new tokens
    "distilgpt2": [(1, 16, 64), (16, 64, 32)],
    "gpt2": [(1, 16, 64), (16, 64, 32), (200, 8, 4)],
}


def rows(name: str) -> Iterator[list[str]]:
    reference: Any = GPT2LMHeadModel.from_pretrained(REPOSITORIES[name])
    with LLM(name) as llm, serving(name) as (_, http):

        def rates(count: int, length: int, tokens: int) -> list[float]:
            def prompts() -> list[list[int]]:
                return [random_ids(length) for _ in range(count)]

            options: dict[str, Any] = {"max_tokens": tokens, "ignore_eos": True, "top_k": 50}
            lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
            times = medians(
                lambda: llm.generate(prompts(), **options),
                lambda: list(llm.stream(prompts(), **options)),
                lambda: post(http, "/v1/completions", prompt=prompts(), **options),
                lambda: reference.generate(torch.tensor(prompts()), do_sample=True, top_k=50, **lengths),
            )
            return [count * tokens / seconds for seconds in times]

        for count, length, tokens in CASES[name]:
            figures = (f"{rate:,.0f}" for rate in rates(count, length, tokens))
            yield [f"{name}: {tokens} tokens after {count} x {length}", *figures]


def run() -> Table:
    yield ["Tokens/s", "`LLM.generate`", "`LLM.stream`", "The server", "transformers"]
    for name in CASES:
        yield from rows(name)
