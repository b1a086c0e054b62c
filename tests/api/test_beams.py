"""Beam search, against transformers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import GPT2LMHeadModel

import model
from model import LLM
from tests.client import generate, metric, post, wait_until
from tests.faults.wire import ask
from tests.steps import random_network

PROMPT = [40, 2883, 6155, 351, 616, 13779, 3290]  # I enjoy walking with my cute dog
END = 3


def theirs(network, prompt, end, max_tokens, n=1, min_tokens=0, **options):
    lengths = {"max_new_tokens": max_tokens, "min_new_tokens": min_tokens, "num_return_sequences": n}
    rows = network.generate(torch.tensor([prompt]), eos_token_id=end, pad_token_id=end, **lengths, **options)
    texts = [row[len(prompt) :] for row in rows.tolist()]
    return [text[: text.index(end) + 1] if end in text else text for text in texts]


@pytest.mark.parametrize(
    "options",
    [{"num_beams": 4}, {"num_beams": 5, "n": 3, "no_repeat_ngram_size": 2, "early_stopping": True}],
    ids=str,
)
def test_gpt2_gives_transformers_sequences(http, reference, options):
    reply = post(http, "/generate", prompt=PROMPT, max_tokens=14, **options)
    ours = [choice["token_ids"] for choice in reply.get("choices", [reply])]
    assert ours == theirs(reference, PROMPT, 50256, 14, **options)
    assert ours[0] != generate(http, PROMPT, max_tokens=14)["token_ids"]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Its few tokens make texts end often, and at different lengths."""
    folder = tmp_path_factory.mktemp("beams")
    model.save(random_network(vocab_size=12, context=64, width=32, layers=1, heads=2, tied_head=False), folder)
    return folder, GPT2LMHeadModel.from_pretrained(folder)


OPTIONS = [
    {"num_beams": 2},
    {"num_beams": 4, "n": 4},
    {"num_beams": 4, "n": 2, "early_stopping": True},
    {"num_beams": 3, "n": 3, "early_stopping": "never", "length_penalty": 2.0},
    {"num_beams": 4, "n": 4, "length_penalty": -1.0},
    {"num_beams": 3, "n": 2, "length_penalty": 0.0, "min_tokens": 6},
    {"num_beams": 4, "n": 2, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
]


@pytest.mark.parametrize(
    "settings", [{"plain": True}, {"weights": "int16", "max_batch": 3, "cache_tokens": 64, "prefix_tokens": 0}], ids=str
)
def test_every_way_to_end_is_transformers_even_among_other_searches_in_a_small_engine(small, settings):
    folder, reference = small
    cases = [([first, 5, 7], options) for first in (1, 2, 8) for options in OPTIONS]
    with LLM(folder, **settings) as llm, ThreadPoolExecutor(len(cases)) as pool:
        results = list(
            pool.map(lambda case: llm.generate(case[0], max_tokens=8, stop_token_ids=[END], **case[1]), cases)
        )
        pages = llm._thread.engine.scheduler.pages
        assert (pages.held, len(pages.idle) <= pages.most_idle <= 128) == (0, True)
    for (prompt, options), result in zip(cases, results, strict=True):
        assert [choice.token_ids for choice in result.choices] == theirs(reference, prompt, END, 8, **options), options
    assert {choice.finish_reason for result in results for choice in result.choices} == {"stop", "length"}


def test_each_beam_computes_only_its_newest_token(http):
    rows = metric(http, "vllm:iteration_tokens_total_sum")
    post(http, "/generate", prompt=PROMPT, max_tokens=20, num_beams=4, ignore_eos=True, cache_salt="beams")
    assert metric(http, "vllm:iteration_tokens_total_sum") - rows == len(PROMPT) + 19 * 4


def test_a_stream_and_the_other_dialects_give_the_same_text(http):
    text = generate(http, "The best", max_tokens=6, num_beams=3)["text"]
    listed = post(http, "/v1/completions", prompt=["A", "The best"], max_tokens=6, num_beams=3, n=2)["choices"]
    assert (len(listed), listed[2]["text"]) == (4, text)
    assert post(http, "/", inputs="The best", parameters={"max_new_tokens": 6, "num_beams": 3}) == [
        {"generated_text": text}
    ]


def test_a_search_changes_no_other_requests_log_probabilities(server, http):
    body = {"prompt": PROMPT, "max_tokens": 6, "logprobs": 2, "seed": 1}
    alone = post(http, "/generate", **body)
    with ask(server, {"prompt": "a", "max_tokens": 1000, "num_beams": 2, "ignore_eos": True}):
        wait_until(lambda: metric(http, "gpt2:current_step_tokens") == 2)
        assert post(http, "/generate", **body) == alone


def test_a_client_that_leaves_frees_the_search(server, http):
    with ask(server, {"prompt": "a", "max_tokens": 1000, "num_beams": 8, "ignore_eos": True}):
        wait_until(lambda: metric(http, "gpt2:current_step_tokens") == 8)
    wait_until(lambda: metric(http, "vllm:num_requests_waiting") + metric(http, "vllm:num_requests_running") == 0)
    assert metric(http, "vllm:kv_cache_usage_perc") == 0


@pytest.mark.parametrize("option", [{"n": 5}, {"logprobs": 0}, {"stop": "a"}, {"regex": "a"}], ids=str)
def test_what_does_not_go_with_beams_is_refused(http, option):
    response = http.post("/generate", json={"prompt": "a", "num_beams": 4, **option})
    assert (response.status_code, f"`{next(iter(option))}`" in response.text) == (400, True)
