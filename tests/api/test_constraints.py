"""Constrained output on the real gpt2: every reply that stops conforms."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
import torch
from huggingface_hub import InferenceClient

from model import LLM, UserError
from model.engine.grammar_errors import NO_TOKEN, TOO_COMPLEX
from model.tokenizers.tokenizer import Tokenizer
from tests.client import COUNTING, generate, metric, post
from tests.steps import random_network
from tests.vocabularies import characters_of


class Pet(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=12)
    kind_of_animal: Literal["cat", "dog"]
    age: int = pydantic.Field(ge=0, le=30)


PET = Pet.model_json_schema()
TOO_MANY_RULES = "start: " + " | ".join(f'"a" "{number}" start?' for number in range(3000))
TOO_LARGE = "is too large to be followed exactly, so write it as a string"
NOTHING = r"[^\s\S]"  # no text fits it
CASES = [
    ({"choice": [" yes", " no", " peut-être 🌍", '"\n']}, r' yes| no| peut-être 🌍|"\n'),
    ({"regex": r" \d{3}-[a-c]{2}/é"}, r" \d{3}-[a-c]{2}/é"),
    ({"json_schema": PET}, r'\{"name":".*","kind_of_animal":"(cat|dog)","age":\d+\}'),
    ({"grammar": 'start: "(" WORD ("," WORD)~0..2 ")"\nWORD: /[a-z]{1,4}/'}, r"\([a-z]+(,[a-z]+){0,2}\)"),
    ({"grammar": 'root ::= "n=" [0-9] [0-9]'}, r"n=\d\d"),
    ({"choice": ["<|endoftext|> as text"]}, r"<\|endoftext\|> as text"),
]


@pytest.mark.parametrize(("constraint", "pattern"), CASES, ids=lambda value: str(value)[:30])
def test_replies_conform_and_are_the_same_alone_and_under_load(http, constraint, pattern):
    """Alone, forced tokens and repeats are guessed, and under load fewer are."""

    def ask(seed):
        return post(http, "/generate", prompt="My pet:", seed=seed, max_tokens=80, **constraint)

    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(ask, range(8)))
    for reply in replies:
        assert reply["finish_reason"] == "stop"
        assert re.fullmatch(pattern, reply["text"], re.DOTALL), reply["text"]
    assert [ask(0), ask(1)] == replies[:2]
    assert generate(http, "My pet:", temperature=1, max_tokens=80, **constraint)["text"] == replies[0]["text"]


def test_an_object_gets_unlisted_keys_only_if_its_schema_asks_for_them(http):
    listed = {"type": "object", "properties": {"a": {"const": {"properties": {}}}}, "required": ["a"]}
    commas = {"max_tokens": 20, "logit_bias": {"11": 50}}
    assert generate(http, "a", json_schema=listed, **commas)["text"] == '{"a":{"properties":{}}}'
    for asking in ({"additionalProperties": True}, {"required": ["a", "b"]}):
        assert "," in generate(http, "a", json_schema=listed | asking, **commas)["text"]


def test_among_the_allowed_tokens_the_models_own_preference_decides(http):
    assert generate(http, COUNTING, choice=[" nine", " four", " six"])["text"] == " four"
    assert generate(http, COUNTING, regex=r"( [a-z]+,){2}")["text"] == " four, five,"


def test_forced_tokens_take_no_steps_of_their_own(http):
    text = "The quick brown fox jumps over the lazy dog, and then it goes home."
    steps = metric(http, "vllm:iteration_tokens_total_count")
    reply = post(http, "/generate", prompt="Say:", choice=[text])
    assert (reply["text"], len(reply["token_ids"])) == (text, 16)
    assert metric(http, "vllm:iteration_tokens_total_count") - steps <= 3


@pytest.mark.parametrize(("max_tokens", "reason"), [(1, "length"), (2, "stop")])
def test_a_text_that_is_complete_at_its_last_token_stops(http, max_tokens, reason):
    assert generate(http, "a", choice=[" one two"], max_tokens=max_tokens)["finish_reason"] == reason


def test_a_text_that_may_end_ends_with_the_end_token_unless_that_is_ignored(http):
    options = {"regex": "[a-z]*", "logit_bias": {"50256": 100}, "max_tokens": 3}
    assert generate(http, "a", **options)["token_ids"] == [50256]
    assert re.fullmatch("[a-z]{3,}", generate(http, "a", ignore_eos=True, **options)["text"])


def test_the_constraint_holds_across_a_sliding_window(http):
    options = {"sliding_window": True, "max_tokens": 60, "truncate_prompt_tokens": 1010, "temperature": 0}
    assert re.fullmatch(r"(\d,){9}", post(http, "/generate", prompt=" a" * 1010, regex=r"(\d,){9}", **options)["text"])


@pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the SDK's opinion of completions
def test_each_dialects_own_names(server):
    with openai.OpenAI(base_url=server.url + "/v1", api_key="unused") as client:

        def complete(**extra):
            reply = client.completions.create(model="gpt2", prompt="My pet:", max_tokens=80, seed=1, extra_body=extra)
            return reply.choices[0].text

        text = complete(response_format={"type": "json_schema", "json_schema": {"name": "pet", "schema": PET}})
        assert Pet.model_validate_json(text)
        assert complete(structured_outputs={"json": PET}) == complete(guided_json=json.dumps(PET)) == text
        assert complete(structured_outputs={"choice": ["a", "b"]}) in ("a", "b")
        assert complete(response_format={"type": "json_object"}).startswith("{")
        assert complete(response_format={"type": "text"}) == complete()
    tgi = InferenceClient(base_url=server.url, token="unused").text_generation
    assert tgi("My pet:", grammar={"type": "json", "value": PET}, do_sample=True, seed=1) == text
    assert tgi(COUNTING, grammar={"type": "regex", "value": " [a-z]+!"}, max_new_tokens=9).startswith(" four")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": "a" * 300_000}, "the limit is 262144"),
        ({"json_schema": {"type": "nothing"}}, "nothing"),
        ({"json_schema": {"$ref": "other.json"}}, "other.json"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": "{"}, "json_schema"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "start: <|nothing|>"}, "<|nothing|>"),
        ({"choice": []}, "at least 1"),
        ({"choice": ["a"], "regex": "a"}, "together"),
        ({"regex": "a", "stop": "b"}, "together"),
        ({"allowed_token_ids": [50257]}, "50256"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_constraint_is_a_400_that_names_the_cause(http, options, cause):
    response = http.post("/generate", json={"prompt": "a", "stream": True, **options})
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
    assert len(response.text) < 600


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("regex", "(a", "is not valid: unclosed group"),
        ("regex", "(" + "a" * 999, "is not valid: unclosed group"),
        ("regex", NOTHING, f"cannot be followed: {NO_TOKEN}"),
        ("regex", "(a{1000}){1000}{1000}", f"cannot be followed: {TOO_COMPLEX}"),
        ("json_schema", {"type": "string", "pattern": "("}, "is not valid: in one of its patterns, unclosed group"),
        ("json_schema", {"enum": [{"id": 2**53 + 1}]}, f"is not valid: {2**53 + 1} {TOO_LARGE}"),
        ("json_schema", {"items": {"minimum": 10**18 + 1}}, f"is not valid: {10**18 + 1} {TOO_LARGE}"),
        ("grammar", 'start: a\na: "a" b', 'is not valid: unknown name: "b" (line 2)'),
        ("grammar", TOO_MANY_RULES, f"cannot be followed: {TOO_COMPLEX}"),
        ("grammar", "start: <[99999]>", "cannot be followed: Token range end too large: 99999"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_constraints_error_is_in_plain_words_and_names_the_option(http, name, value, message):
    error = http.post("/generate", json={"prompt": "a", name: value}).json()["error"]
    assert error["message"] == f"`{name}` {message}."
    assert error["param"] == name


@pytest.mark.parametrize("pattern", ["(", NOTHING])
def test_each_dialect_names_the_field_that_held_the_constraint(http, pattern):
    schema = {"type": "string", "pattern": pattern}
    for field, value in [
        ("structured_outputs", {"regex": pattern}),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": schema}}),
    ]:
        error = http.post("/v1/completions", json={"prompt": "a", field: value}).json()["error"]
        assert error["message"].startswith(f"`{field}` ")
        assert error["param"] == field
    reply = http.post("/", json={"inputs": "a", "parameters": {"grammar": {"type": "regex", "value": pattern}}})
    assert reply.status_code == 422
    assert reply.json()["error"].startswith("`grammar` ")


def test_bad_words_and_allowed_tokens_are_those_of_transformers(http, reference):
    ids = torch.tensor([[3198, 11, 734, 11, 1115, 11]])

    def theirs(**options):
        return reference.generate(ids, max_new_tokens=8, pad_token_id=0, **options)[0, 6:].tolist()

    banned = generate(http, COUNTING, max_tokens=8, bad_words=["five", "four, ten"])["token_ids"]
    assert banned == theirs(bad_words_ids=[[1936], [1440, 11, 3478]]) != theirs(bad_words_ids=[[1936]])
    allowed = [13, 290, 1936, 2237]
    only = generate(http, COUNTING, max_tokens=8, allowed_token_ids=allowed)["token_ids"]
    assert only == theirs(prefix_allowed_tokens_fn=lambda *_: allowed)


@pytest.mark.parametrize("plain", [False, True])
def test_a_model_of_characters_with_no_end_token(plain):
    tokenizer = Tokenizer(characters_of('abcdefghijklmnopqrstuvwxyz0123456789_{}":,'))
    network = random_network(vocab_size=tokenizer.size, context=128, width=16, layers=1, heads=1)
    with LLM(network, tokenizer, plain=plain) as llm:
        for choice in llm.generate("a", json_schema=Pet, n=4, seed=0, max_tokens=100).choices:
            assert choice.finish_reason == "stop"
            assert Pet.model_validate_json(choice.text)
        for pattern in ("A", "abC"):
            with pytest.raises(UserError, match="`regex` cannot be followed: the model has no token") as raised:
                llm.generate("a", regex=pattern)
            assert raised.value.param == "regex"
        assert llm.generate("a", regex="ab").text == "ab"
