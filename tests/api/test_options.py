"""The options that change or report the logits, against transformers."""

import pytest
import torch

from tests.client import COUNTING, events, generate, post

PROMPT = [464, 3290, 3332, 319, 262, 2603, 13, 383, 3290, 3332, 319, 262]  # The dog sat on the mat. The dog sat on the


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"repetition_penalty": 1.04}, {"repetition_penalty": 1.04}),
        ({"no_repeat_ngram_size": 1}, {"no_repeat_ngram_size": 1}),
        ({"no_repeat_ngram_size": 3}, {"no_repeat_ngram_size": 3}),
        ({"logit_bias": {"2603": -100, "3797": 6}}, {"sequence_bias": {(2603,): -100.0, (3797,): 6.0}}),
        (
            {"logit_bias": {"13": 20}, "repetition_penalty": 1.2},
            {"sequence_bias": {(13,): 20.0}, "repetition_penalty": 1.2},
        ),
        ({"min_tokens": 12, "stop_token_ids": [13]}, {"min_new_tokens": 12, "eos_token_id": [13, 50256]}),
    ],
    ids=str,
)
def test_greedy_text_is_that_of_transformers_processors(http, reference, ours, theirs):
    expected = reference.generate(torch.tensor([PROMPT]), max_new_tokens=12, pad_token_id=0, **theirs)[0, len(PROMPT) :]
    assert generate(http, PROMPT, max_tokens=12, **ours)["token_ids"] == expected.tolist()
    assert generate(http, PROMPT, max_tokens=12)["token_ids"] != expected.tolist()


def shortfall(logits, tokens):
    """The most by which a chosen token's logit is under the highest."""
    return (logits.amax(1) - logits[range(len(tokens)), tokens]).max()


@pytest.mark.parametrize(("presence", "frequency"), [(2, 0), (0, 1.5), (-2, -2)])
def test_presence_and_frequency_penalties_count_the_generated_tokens(http, reference, presence, frequency):
    options = {"presence_penalty": presence, "frequency_penalty": frequency}
    tokens = generate(http, PROMPT, max_tokens=24, **options)["token_ids"]
    logits = reference(torch.tensor([PROMPT + tokens])).logits[0, len(PROMPT) - 1 : -1]
    counts = torch.nn.functional.one_hot(torch.tensor(tokens), 50257)
    counts = counts.cumsum(0) - counts
    penalised = logits - presence * (counts > 0) - frequency * counts
    assert shortfall(penalised, tokens) < 0.01  # a near tie may go either way
    assert shortfall(logits, tokens) > 0.5


def test_a_prompt_is_scored_without_generating(http):
    reply = generate(http, COUNTING, echo=True, logprobs=1, max_tokens=0)
    first, *rest = (entry["logprob"] for entry in reply["prompt_logprobs"])
    assert first is None
    assert rest == pytest.approx([-2.969, -5.848, -1.306, -0.924, -0.608], abs=0.015)


def test_logprobs_are_the_models_own_before_any_option_and_change_no_token(http, reference):
    options = {"max_tokens": 6, "temperature": 0.7, "top_k": 2, "logit_bias": {"2603": -100}}
    reply = generate(http, PROMPT, logprobs=5, **options)
    assert reply["token_ids"] == generate(http, PROMPT, **options)["token_ids"]
    exact = reference(torch.tensor([PROMPT + reply["token_ids"]])).logits[0, len(PROMPT) - 1 : -1].log_softmax(1)
    for entry, row in zip(reply["logprobs"], exact, strict=True):
        assert entry["logprob"] == pytest.approx(float(row[entry["token_id"]]), abs=0.03)
        assert [top["logprob"] for top in entry["top_logprobs"]] == pytest.approx(row.topk(5).values.tolist(), abs=0.03)
        assert entry["top_logprobs"][0]["token_id"] == row.argmax()
    streamed = events(http, "/generate", prompt=PROMPT, logprobs=5, seed=0, **options)[:-1]
    assert [event["top_logprobs"] for event in streamed] == [entry["top_logprobs"] for entry in reply["logprobs"]]


def test_a_cached_prompt_is_scored_in_full_again(http):
    body = {"prompt": list(range(500, 600)), "echo": True, "logprobs": 1, "max_tokens": 1, "seed": 0}
    first = post(http, "/generate", **body)
    assert len(first["prompt_logprobs"]) == 100
    assert post(http, "/generate", **body) == first


def test_a_whole_context_can_be_scored(http):
    reply = post(http, "/generate", prompt=" a" * 1024, echo=True, logprobs=0, max_tokens=0)
    assert len(reply["prompt_logprobs"]) == 1024


@pytest.mark.parametrize(
    ("prompt", "text"), [("One, two, three, ", "four,"), ("The United States of Amer", "ica,"), ("See http:", "//www")]
)
def test_token_healing_continues_a_cut_word(http, prompt, text):
    assert generate(http, prompt, max_tokens=2, token_healing=True)["text"][:3] == text[:3]
    assert generate(http, prompt, max_tokens=2)["text"][:3] != text[:3]


@pytest.mark.parametrize(
    ("prompt", "start", "healed"),
    [
        ("Best rega", "rd", 2),
        ("Thank you for your consid", "eration", 2),
        ("It is a tokenizer", "", 1),
        ("A, ", "", 1),
    ],
)
def test_healing_backs_up_over_an_unfinished_word(http, prompt, start, healed):
    reply = generate(http, prompt, max_tokens=3, token_healing=True)
    assert (reply["text"][: len(start)], reply["healed_tokens"]) == (start, healed)
    for seed in range(4):
        reply = post(http, "/generate", prompt=prompt, max_tokens=4, token_healing=True, temperature=3, seed=seed)
        kept = post(http, "/tokenize", prompt=prompt)["tokens"][:-healed]
        assert post(http, "/detokenize", tokens=kept + reply["token_ids"])["prompt"] == prompt + reply["text"]


def test_best_of_keeps_the_likeliest_samples(http):
    body = {"prompt": "The", "max_tokens": 4, "seed": 2}
    drawn = post(http, "/generate", n=6, logprobs=0, **body)["choices"]
    drawn.sort(key=lambda choice: -sum(entry["logprob"] for entry in choice["logprobs"]))
    best = post(http, "/generate", n=2, best_of=6, **body)["choices"]
    assert best == [{key: choice[key] for key in ("text", "token_ids", "finish_reason")} for choice in drawn[:2]]


def test_healing_keeps_to_min_tokens(http):
    reply = generate(http, "One, two,", token_healing=True, min_tokens=4, max_tokens=4, stop_token_ids=[11])
    assert (len(reply["token_ids"]), reply["finish_reason"]) == (4, "length")
    assert post(http, "/detokenize", tokens=reply["token_ids"])["prompt"] == "," + reply["text"]


def test_prompts_that_differ_only_in_the_healed_token_each_give_their_own_text(http):
    options = {"token_healing": True, "seed": 7, "max_tokens": 5}
    _, listed = post(http, "/v1/completions", prompt=["I like the", "I like to"], **options)["choices"]
    assert listed["text"] == post(http, "/generate", prompt="I like to", **options)["text"]


def test_a_prompt_longer_than_the_context_is_scored_whole_and_continued_as_without_scores(http, reference):
    prompt = [PROMPT[i % 12] + i // 12 % 7 for i in range(1500)]
    options = {"prompt": prompt, "sliding_window": True, "max_tokens": 2, "seed": 1}
    reply = post(http, "/generate", echo=True, logprobs=0, **options)
    assert [entry["token_id"] for entry in reply["prompt_logprobs"]] == prompt
    assert reply["token_ids"] == post(http, "/generate", **options)["token_ids"]
    last_window = reference(torch.tensor([prompt[508:]]), logits_to_keep=9).logits[0, :-1].log_softmax(1)
    exact = last_window[range(8), prompt[-8:]].tolist()
    assert [entry["logprob"] for entry in reply["prompt_logprobs"][-8:]] == pytest.approx(exact, abs=0.05)
