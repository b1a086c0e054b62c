"""Constrained output beside plain generation, and beam search beside transformers."""

import statistics
from collections.abc import Iterator
from typing import Any

import torch
from transformers import GPT2LMHeadModel

from app.commands.load import SAMPLED, WORKLOADS, Target, measure
from benchmarks.common import TEXT, Table, excerpt, medians, post, random_ids, seconds, serving
from model import LLM
from model.hub import REPOSITORIES

ROUNDS = 3
LONG_TEXT = {"type": "string", "minLength": 2000}  # so that every stream writes all its tokens
ON_TEAM: dict[str, dict[str, Any]] = {
    "a regex": {"regex": r"( ?[A-Za-z]+[,.]?)+"},
    "a regex that counts characters": {"regex": "[A-Za-z ,.]{2000,}"},
    "a JSON Schema": {
        "json_schema": {
            "properties": {"title": {"type": "string"}, "story": LONG_TEXT},
            "required": ["title", "story"],
            "type": "object",
        }
    },
    "100 bad_words": {"bad_words": sorted(set(TEXT.split()))[1000:1100]},
}
FIELDS = ["is_urgent", "needs_a_reply", "mentions_a_refund", "written_in_english", "has_an_order_number"]
FORM = {"type": "object", "properties": {name: {"type": "boolean"} for name in FIELDS}, "required": FIELDS}


def constraints() -> Iterator[list[str]]:
    with serving("gpt2") as (server, http):

        def team(options: dict[str, Any]) -> float:
            return measure(Target(server.url, TEXT, SAMPLED | options), WORKLOADS["team"], 0.1)["tokens_per_s"]

        def one_stream(options: dict[str, Any]) -> float:
            replies = []
            time = seconds(lambda: replies.append(post(http, "/generate", prompt=excerpt(80), **options).json()))
            return len(replies[0]["token_ids"]) / time

        for name, options in ON_TEAM.items():
            post(http, "/generate", prompt="a", max_tokens=1, **options)
            share = statistics.median(team(options) / team({}) for _ in range(ROUNDS))
            yield [f"team with {name}; plain", f"{share:.2f}x"]
        plain = {"max_tokens": 40, "ignore_eos": True}
        share = statistics.median(one_stream({"json_schema": FORM}) / one_stream(plain) for _ in range(ROUNDS))
        yield ["One stream that fills in a form of five keys; plain", f"{share:.2f}x"]


def beams() -> Iterator[list[str]]:
    reference: Any = GPT2LMHeadModel.from_pretrained(REPOSITORIES["gpt2"])

    def speed_up(length: int, tokens: int) -> float:
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens, "pad_token_id": 0}
        ours, theirs = medians(
            lambda: llm.generate(random_ids(length), num_beams=4, min_tokens=tokens, max_tokens=tokens),
            lambda: reference.generate(torch.tensor([random_ids(length)]), num_beams=4, **lengths),
        )
        return theirs / ours

    with LLM("gpt2") as llm:
        for length, tokens in ((10, 40), (300, 16)):
            yield [f"4 beams, {tokens} tokens after {length}; transformers", f"{speed_up(length, tokens):.2f}x"]


def run() -> Table:
    yield ["Ours; compared with", "Speed"]
    yield from constraints()
    yield from beams()
