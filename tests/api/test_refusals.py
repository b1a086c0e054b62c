"""Bad input gets a short 4xx that names its field, before any stream starts."""

import json

import pytest

from app import limits

BAD_FIELDS = [
    ({"prompt": [50257]}, "50256"),
    ({"prompt": [-1]}, "50256"),
    ({"prompt": [2**70]}, "50256"),
    ({"prompt": [1, "2", True]}, "token ids"),
    ({"prompt": [{"secret": 1}] * 10_000}, "token ids"),
    ({"prompt": "a\ud83d"}, "surrogate"),
    ({"prompt": " a" * 1024}, "1024 tokens"),
    ({"prompt": " a" * 1025}, "1025 tokens, which leaves no room in the context of 1024"),
    ({"prompt": " " * 1_000_000 + "x"}, "1000001 characters"),
    ({"prompt": "a" * 100_000}, "25000 tokens"),
    ({"temperature": float("nan")}, "finite"),
    ({"temperature": float("inf")}, "finite"),
    ({"temperature": -1}, "0"),
    ({"temperature": "1"}, "number"),
    ({"max_tokens": True}, "integer"),
    ({"max_tokens": -1}, "0"),
    ({"max_tokens": 10**6, "sliding_window": True}, "32768"),
    ({"max_tokens": 30_000, "sliding_window": True, "n": 100}, "262144"),
    ({"max_new_tokens": 3, "max_tokens": 4}, "differ"),
    ({"top_p": 1.5}, "1"),
    ({"seed": 2**64}, "less than"),
    ({"n": 0}, "1"),
    ({"n": 10**6}, "128"),
    ({"best_of": 1, "n": 2}, "less than"),
    ({"logprobs": 1_000_000}, "20"),
    ({"logprobs": 20, "n": 128, "max_tokens": 1000}, "1048576"),
    ({"logit_bias": {"50257": 1}}, "50256"),
    ({"logit_bias": {"-1": 1}}, "50256"),
    ({"logit_bias": {"the": 1}}, "token ids"),
    ({"logit_bias": {"1": 101}}, "100"),
    ({"logit_bias": dict.fromkeys(map(str, range(5000)), 1)}, "4096"),
    ({"stop_token_ids": [50257]}, "50256"),
    ({"stop": ""}, "1 to 512"),
    ({"stop": ["x"] * 65}, "64"),
    ({"stop": ["\ud83d"]}, "512"),
    ({"min_tokens": 9, "max_tokens": 3}, "more than"),
    ({"repetition_penalty": 0}, "0.01"),
    ({"truncate_prompt_tokens": 0}, "0"),
    ({"truncate_prompt_tokens": -1, "max_tokens": 1024}, "no prompt"),
    ({"token_healing": True, "echo": True}, "echoed"),
]


@pytest.mark.parametrize("path", ["/generate", "/v1/completions"])
@pytest.mark.parametrize(
    ("fields", "cause"), BAD_FIELDS, ids=lambda value: str(value)[:40].encode("ascii", "replace").decode()
)
def test_a_bad_field_is_named(http, path, fields, cause):
    response = http.post(path, content=json.dumps({"prompt": "Hello", "stream": True} | fields))
    error = response.json()["error"]
    field = next(iter(fields))
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", field)
    assert f"`{field}`" in error["message"]
    assert cause in error["message"]
    assert len(response.text) < 400
    assert "secret" not in response.text


def test_an_unknown_field_is_named_with_the_nearest_known_one(http):
    error = http.post("/generate", json={"prompt": "Hello", "temprature": 1}).json()["error"]
    assert error["message"] == "`temprature` is not a known field. Did you mean `temperature`?"
    assert http.post("/generate", json={}).json()["error"]["param"] == "prompt"


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b'{"prompt": "\xff"}', b"[" * 100_000, b"1" * 10_000], ids=len)
def test_a_body_that_is_no_json_object_is_refused(http, body):
    response = http.post("/generate", content=body)
    assert response.status_code == 400
    assert "JSON" in response.json()["error"]["message"]


@pytest.mark.parametrize("chunked", [False, True])
def test_a_body_over_the_limit_is_refused(http, chunked):
    body = b" " * (limits.BODY_BYTES + 1)
    response = http.post("/generate", content=iter([body]) if chunked else body)
    assert response.status_code == 413
    assert str(limits.BODY_BYTES) in response.json()["error"]["message"]


def test_too_many_prompts_are_refused(http):
    assert "256" in http.post("/v1/completions", json={"prompt": ["a"] * 257}).json()["error"]["message"]
    assert "2048" in http.post("/v1/completions", json={"prompt": ["a"] * 99, "n": 99}).json()["error"]["message"]


def test_another_sites_page_may_not_call(http, server):
    body = {"prompt": "Hello", "max_tokens": 1}
    for origin, status in (("http://other.example", 403), ("null", 403), (server.url, 200)):
        assert http.post("/generate", json=body, headers={"origin": origin}).status_code == status


def test_unknown_routes_and_methods_get_the_usual_error(http):
    for response, status in ((http.get("/nowhere"), 404), (http.get("/generate"), 405)):
        assert response.status_code == status
        assert "/docs" in response.json()["error"]["message"]


@pytest.mark.parametrize("path", ["/generate", "/v1/completions", "/v1/chat/completions", "/"])
@pytest.mark.parametrize(
    "option",
    [{"num_beam_groups": 2}, {"penalty_alpha": 0.6}, {"bad_words_ids": [[1]]}, {"tools": [{}]}],
    ids=str,
)
def test_an_option_that_is_not_built_is_refused_in_every_dialect(http, path, option):
    body = {"inputs": "a", "parameters": option} if path == "/" else {"prompt": "a", **option}
    response = http.post(path, json=body)
    assert response.status_code == (422 if path == "/" else 400)
    assert f"`{next(iter(option))}` is not supported" in response.text
