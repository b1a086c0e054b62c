"""The TGI dialect, through the real client, and the tokenizer's routes."""

import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import ValidationError

from tests.client import COUNTING, post


@pytest.fixture(scope="module", params=["", "/generate"])
def complete(server, request):
    return InferenceClient(base_url=server.url + request.param, token="unused").text_generation


def test_a_bare_call_is_greedy(complete):
    assert complete(COUNTING, max_new_tokens=3, seed=1) == " four, five"
    assert complete(COUNTING, max_new_tokens=1, return_full_text=True) == COUNTING + " four"
    assert complete("x " * 2000 + "\n" + COUNTING, max_new_tokens=1, truncate=6) == " four"


def test_details(complete):
    reply = complete(COUNTING, stop=[" five"], details=True, decoder_input_details=True, top_n_tokens=2)
    details = reply.details
    assert (reply.generated_text, details.finish_reason, details.seed) == (" four, five", "stop_sequence", None)
    assert [token.id for token in details.tokens] == [top[0]["id"] for top in details.top_tokens] == [1440, 11, 1936]
    assert [token.logprob for token in details.prefill[:2]] == [None, pytest.approx(-2.969, abs=0.015)]


def test_a_stream_ends_on_the_special_token(complete):
    *_, last = events = list(complete("Thanks for reading!", stream=True, details=True))
    assert [(event.index, event.token.special) for event in events] == [(1, False), (2, False), (3, False), (4, True)]
    assert (last.token.text, last.generated_text) == ("<|endoftext|>", "\n\nAdvertisements")
    assert (last.details.finish_reason, last.details.generated_tokens, last.details.input_length) == ("eos_token", 4, 4)
    assert list(complete("🌍🌍🌍", max_new_tokens=3, stream=True)) == ["", "", "🌍"]


def test_sampling_reports_its_seed_and_best_of_lists_the_losers(complete, http):
    reply = complete("The", temperature=0.9, max_new_tokens=4, best_of=3, details=True)
    again = post(http, "/generate", prompt="The", temperature=0.9, max_tokens=4, best_of=3, seed=reply.details.seed)
    assert (reply.generated_text, len(reply.details.best_of_sequences)) == (again["text"], 2)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("options", "cause"), [({"max_new_tokens": 1019}, "6 tokens"), ({"watermark": True}, "not supported")]
)
def test_refusals_raise_the_clients_own_error(complete, stream, options, cause):
    with pytest.raises(ValidationError, match=cause):
        complete(COUNTING, stream=stream, **options)


def test_each_route_has_its_own_shape(http):
    body = {"inputs": COUNTING, "parameters": {"max_new_tokens": 1}}
    assert post(http, "/", **body) == [post(http, "/generate", **body)] == [{"generated_text": " four"}]
    assert http.post("/generate_stream", json=body).text.startswith('data: {"index": 1, "token": {"id": 1440')
    assert http.post("/generate", json=body | {"prompt": "a"}).status_code == 422
    assert "inside `parameters`" in http.post("/generate", json=body | {"temperature": 0}).json()["error"]
    info = http.get("/info").json()
    assert (info["max_total_tokens"], info["sliding_window_length"]) == (1024, 1016)
    assert info["end_token_ids"] == info["score_start_ids"] == [50256]


def test_tokenizer_routes(http):
    assert post(http, "/tokenize", prompt="a<|endoftext|>b", add_special_tokens=False)["tokens"] == [64, 50256, 65]
    assert post(http, "/tokenize", prompt=" a" * 50_000)["count"] == 50_000
    assert post(http, "/tokenize", inputs="é b") == [
        {"id": 2634, "text": "é", "start": 0, "stop": 2},
        {"id": 275, "text": " b", "start": 2, "stop": 4},
    ]
    assert "over 1048576 tokens" in http.post("/tokenize", json={"inputs": "a1" * 530_000}).json()["error"]
    assert post(http, "/detokenize", tokens=[1440, 11, 1936]) == {"prompt": " four, five"}
    assert http.post("/detokenize", json={"tokens": [-1]}).json()["error"]["param"] == "tokens"
    assert http.get("/tokenizer_info").json()["eos_token"] == "<|endoftext|>"
