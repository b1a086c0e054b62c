"""POST /generate on the real gpt2. The helper asks every case both whole and streamed."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.client import COUNTING, events, generate, metric, post


def test_the_reply_has_the_documented_shape_whatever_the_content_type(http):
    body = b'{"prompt": "One, two, three,", "max_new_tokens": 3, "temperature": 0, "seed": 8127, "top_k": null}'
    assert http.post(
        "/generate", content=body, headers={"content-type": "application/x-www-form-urlencoded"}
    ).json() == {
        "text": " four, five",
        "token_ids": [1440, 11, 1936],
        "finish_reason": "length",
        "seed": 8127,
        "usage": {"prompt_tokens": 6, "completion_tokens": 3, "total_tokens": 9},
    }


def test_a_stream_has_one_event_a_token_and_asks_proxies_not_to_buffer(http):
    body = {"prompt": COUNTING, "max_tokens": 3, "temperature": 0}
    assert events(http, "/generate", **body)[:2] == [{"text": " four", "token_id": 1440}, {"text": ",", "token_id": 11}]
    headers = http.post("/generate", json=body | {"stream": True}).headers
    assert headers["content-type"] == "text/event-stream"
    assert (headers["cache-control"], headers["x-accel-buffering"]) == ("no-cache", "no")


def test_the_default_is_64_sampled_tokens_and_the_reported_seed_repeats_them(http):
    first, second = (post(http, "/generate", prompt="Hello", ignore_eos=True) for _ in range(2))
    assert len(first["token_ids"]) == 64
    assert first["token_ids"] != second["token_ids"]
    assert post(http, "/generate", prompt="Hello", ignore_eos=True, seed=first["seed"]) == first


@pytest.mark.parametrize(
    ("prompt", "ids", "text"),
    [
        ("🌍🌍🌍", [8582, 234, 235] * 2, "🌍🌍"),
        ("東京 東京 東京", [10545, 251, 109, 12859, 105], " 東京"),
        ("Привет, Привет, Привет,", [12466, 253, 21169, 18849], " При"),
        ("🌍🌍🌍", [8582, 234, 235, 8582], "🌍\ufffd"),
        ("yes ? no ? yes ? no", [5633, 3763, 5633], " ? yes ?"),
        ("", [198], "\n"),
        ([], [198], "\n"),
        ([3198, 11, 734, 11, 1115, 11], [1440], " four"),
    ],
)
def test_text_is_decoded_exactly(http, prompt, ids, text):
    reply = generate(http, prompt, max_tokens=len(ids))
    assert (reply["token_ids"], reply["text"]) == (ids, text)


@pytest.mark.parametrize(
    ("prompt", "options", "text", "reason"),
    [
        (COUNTING, {"stop": "e, si"}, " four, fiv", "stop"),
        (COUNTING, {"stop": "e, si", "include_stop_str_in_output": True}, " four, five, si", "stop"),
        ("Monday, Tuesday, Wednesday,", {"stop": ["never", "day, Sat"]}, " Thursday, Fri", "stop"),
        ("東京 東京 東京", {"stop": "京"}, " 東", "stop"),
        (COUNTING, {"stop": "five!", "max_tokens": 3}, " four, five", "length"),
        (COUNTING, {"stop": ",", "min_tokens": 3}, " four, five", "stop"),
        (COUNTING, {"stop_token_ids": [1936]}, " four,", "stop"),
        (COUNTING, {"max_tokens": 0}, "", "length"),
        (COUNTING, {"max_tokens": 1, "echo": True}, COUNTING + " four", "length"),
    ],
)
def test_stops(http, prompt, options, text, reason):
    reply = generate(http, prompt, **options)
    assert (reply["text"], reply["finish_reason"]) == (text, reason)


def test_the_end_of_text_token_is_counted_and_not_shown(http):
    reply = generate(http, "Thanks for reading!")
    assert (reply["token_ids"], reply["finish_reason"]) == ([198, 198, 14592, 50256], "stop")
    assert reply["text"] == "\n\nAdvertisements"
    going_on = generate(http, "Thanks for reading!", ignore_eos=True, max_tokens=6, skip_special_tokens=False)
    assert (len(going_on["token_ids"]), going_on["pieces"][3]) == (6, "<|endoftext|>")
    assert 50256 not in generate(http, "Thanks for reading!", min_tokens=6, max_tokens=6)["token_ids"]


def test_a_literal_end_of_text_marker_is_that_token(http):
    assert generate(http, "a<|endoftext|>b", max_tokens=4) == generate(http, [64, 50256, 65], max_tokens=4)


@pytest.mark.parametrize(("length", "max_tokens", "generated"), [(1023, 1, 1), (1000, 100, 24), (1000, 2**62, 24)])
def test_generation_ends_at_the_edge_of_the_context(http, length, max_tokens, generated):
    reply = generate(http, " a" * length, max_tokens=max_tokens)
    assert (reply["usage"]["prompt_tokens"], len(reply["token_ids"])) == (length, generated)
    assert reply["finish_reason"] == "length"


def test_a_sliding_window_goes_on_from_the_newest_half(http):
    prompt = [257] * 1012
    tokens = generate(http, prompt, max_tokens=9, sliding_window=True, logit_bias={"257": -100})["token_ids"]
    reread = generate(http, (prompt + tokens[:4])[-512:], max_tokens=5, logit_bias={"257": -100})["token_ids"]
    assert tokens[4:] == reread
    assert generate(http, [257] * 5000, max_tokens=1, sliding_window=True)["usage"]["prompt_tokens"] == 512


def test_truncation_keeps_the_end_that_is_asked_for(http):
    assert (
        generate(http, "x " * 2000 + "\n" + COUNTING, max_tokens=3, truncate_prompt_tokens=6)["text"] == " four, five"
    )
    reply = generate(http, COUNTING + " x" * 2000, max_tokens=3, truncate_prompt_tokens=6, truncation_side="right")
    assert reply["text"] == " four, five"


@pytest.mark.parametrize(
    "options",
    [{"temperature": t} for t in (1e-3, 1e-6, 1e-40)] + [{"top_k": 1}, {"top_p": 1e-9}, {"top_p": 0}, {"min_p": 1}],
    ids=str,
)
def test_the_narrowest_sampling_is_greedy(http, options):
    assert generate(http, COUNTING, max_tokens=3, **{"temperature": 1} | options)["text"] == " four, five"


@pytest.mark.parametrize("top_k", [-1, 60000, 2**31, 10**30])
def test_a_top_k_beyond_the_vocabulary_is_no_filter(http, top_k):
    options = {"prompt": "Hello", "seed": 3, "max_tokens": 6}
    assert post(http, "/generate", top_k=top_k, **options) == post(http, "/generate", **options)


def test_n_samples_are_independent_repeatable_and_share_one_prompt(http):
    body = {"prompt": "The", "n": 4, "seed": 7, "max_tokens": 4}
    reply = post(http, "/generate", **body)
    samples = [choice["token_ids"] for choice in reply["choices"]]
    assert len({tokens[0] for tokens in samples}) > 2
    assert reply["usage"] == {"prompt_tokens": 1, "completion_tokens": 16, "total_tokens": 17}
    *streamed, _ = events(http, "/generate", **body)
    assert [[event["token_id"] for event in streamed if event["index"] == i] for i in range(4)] == samples
    assert streamed[-1]["usage"] == reply["usage"]


def test_the_same_request_gives_the_same_reply_alone_and_under_load(http):
    """Alone, a request gets guesses and whole prompts; under load, neighbours and chunks. No prefix is shared."""
    rng = random.Random(0)
    options = [
        {"temperature": 0},
        {"top_k": 5},
        {"top_p": 0.9, "min_p": 0.01},
        {"typical_p": 0.8},
        {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
        {"presence_penalty": 1, "frequency_penalty": 0.5, "logit_bias": {"11": 3}, "min_tokens": 4},
        {"logprobs": 2, "echo": True},
        {"n": 3, "token_healing": True},
        {"stop": [" the", ","]},
    ]
    bodies = [
        {"prompt": rng.choices(range(250, 400), k=rng.choice([1, 2, 15, 17, 33, 210])), "seed": 7, "max_tokens": 10}
        | options[i % len(options)]
        for i in range(51)
    ]
    with ThreadPoolExecutor(len(bodies)) as pool:
        together = list(pool.map(lambda body: post(http, "/generate", **body, cache_salt="load"), bodies))
    for i, body in enumerate(bodies[:18]):
        assert post(http, "/generate", **body, cache_salt=f"alone {i}") == together[i]


@pytest.mark.parametrize("length", [32, 100])
def test_a_reused_prefix_changes_no_token(http, length):
    prompt = list(range(2000 + length, 2000 + 2 * length))
    options = {"seed": 1, "max_tokens": 20, "ignore_eos": True}
    cold = post(http, "/generate", prompt=prompt, **options)
    hits = metric(http, "vllm:prefix_cache_hits_total")
    assert post(http, "/generate", prompt=prompt, **options) == cold
    assert metric(http, "vllm:prefix_cache_hits_total") == hits + length - 1
    continued = post(http, "/generate", prompt=prompt + cold["token_ids"][:17], **options | {"max_tokens": 3})
    assert continued["token_ids"] == cold["token_ids"][17:]
    assert metric(http, "vllm:prefix_cache_hits_total") == hits + length - 1 + (length + 16) // 16 * 16
