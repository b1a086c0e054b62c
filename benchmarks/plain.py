"""The plain back end beside transformers' batched `generate` on the CPU: distilgpt2, 16 streams, 32 tokens after 64."""

from functools import partial
from typing import Any

import torch
from transformers import GPT2LMHeadModel

from benchmarks.common import Table, comparison, medians, random_ids
from model import LLM

STREAMS = 16
PROMPT_TOKENS = 64
NEW_TOKENS = 32
SETTINGS: dict[str, dict[str, Any]] = {"Greedy": {"temperature": 0}, "Top-p 0.95": {"temperature": 0.8, "top_p": 0.95}}


def prompts() -> list[list[int]]:
    return [random_ids(PROMPT_TOKENS) for _ in range(STREAMS)]


def run() -> Table:
    yield ["16 streams", "Plain back end", "transformers", "Ratio"]
    reference: Any = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")

    def theirs(options: dict[str, Any]) -> None:
        ids = torch.tensor(prompts())
        sampling = {"do_sample": True, "top_k": 0, **options} if options["temperature"] else {}
        length = {"max_new_tokens": NEW_TOKENS, "eos_token_id": None, "pad_token_id": 0}
        reference.generate(ids, attention_mask=torch.ones_like(ids), **length, **sampling)

    with LLM("distilgpt2", device="cpu", plain=True) as llm:

        def ours(options: dict[str, Any]) -> None:
            llm.generate(prompts(), max_tokens=NEW_TOKENS, ignore_eos=True, **options)

        for name, options in SETTINGS.items():
            yield comparison(name, *medians(partial(ours, options), partial(theirs, options)))
