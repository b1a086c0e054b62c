"""/score, /v1/embeddings and /classify, on a real server."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import msgspec
import numpy as np
import openai
import pytest
from langchain_openai import OpenAIEmbeddings

from app.commands.launch import launch
from model import LLM
from model.checkpoints import save_folder
from tests.client import metric, post, wait_until
from tests.scoring.small import TOKENIZER, overflowing_network
from tests.scoring.test_pooling import save_classifier

TEXTS = ["The cat sleeps.", "“Wait,” she said 🙂", ""]


@pytest.mark.parametrize("detail", ["text", "words", "tokens"])
def test_scores_are_the_librarys_under_any_load(http, gpt2, detail):
    expected = json.loads(msgspec.json.encode(gpt2.score(TEXTS, "First. ", detail)))
    with ThreadPoolExecutor() as pool:
        others = [
            pool.submit(post, http, "/generate", prompt="Hi", max_tokens=8, logprobs=1),
            pool.submit(post, http, "/v1/embeddings", input=TEXTS[:2]),
            pool.submit(post, http, "/score", text=TEXTS[0], detail="tokens"),
        ]
        assert post(http, "/score", text=TEXTS, context="First. ", detail=detail) == {"scores": expected}
    assert all(other.result() for other in others)
    assert post(http, "/score", text=TEXTS[0], context=["First. "], detail=detail) == {"scores": expected[:1]}


def test_openais_client_and_langchain_get_the_librarys_embeddings(server, gpt2):
    expected = gpt2.embed(TEXTS[:2])
    with openai.OpenAI(base_url=server.url + "/v1", api_key="any") as client:
        reply = client.embeddings.create(model="gpt2", input=TEXTS[:2])  # it asks for base64
        np.testing.assert_array_equal([each.embedding for each in reply.data], expected)
        assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, map(gpt2.tokenizer.encode, TEXTS)))
        ids = gpt2.tokenizer.encode(TEXTS[0])
        reply = client.embeddings.create(
            model="gpt2", input=ids, encoding_format="float", extra_body={"pooling": "last"}
        )
        np.testing.assert_array_equal(reply.data[0].embedding, gpt2.embed(TEXTS[0], pooling="last"))
    with httpx.Client(timeout=120) as connections:
        langchain = OpenAIEmbeddings(
            base_url=server.url + "/v1", api_key="any", check_embedding_ctx_length=False, http_client=connections
        )
        np.testing.assert_array_equal(langchain.embed_documents(TEXTS[:2]), expected)
        np.testing.assert_array_equal(langchain.embed_query(TEXTS[0]), expected[0])


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/score", {"text": ["a", 3]}, "`text[1]` should be text"),
        ("/score", {"text": ["a", "\ud800"]}, "`text[1]` cannot be tokenized"),
        ("/score", {"text": {"a": 1}}, "`text` should be text or a list"),
        ("/score", {"text": []}, "1 to 2048 texts"),
        ("/score", {"text": ["a"] * 2049}, "1 to 2048 texts"),
        ("/score", {"text": "a", "context": ["b", "c"]}, "2 entries for 1 texts"),
        ("/score", {"text": "a", "context": [""] * 2049}, "`context` should hold 1 to 2048"),
        ("/score", {"text": "a", "details": "words"}, "Did you mean `detail`"),
        ("/score", {"text": " a" * 262_144}, "over 262144 tokens"),
        ("/score", {"text": ["a"] * 2000, "context": " " * 5000}, "over 8388608 characters"),
        ("/v1/embeddings", {"input": ["a", ""]}, "`input[1]` is empty"),
        ("/v1/embeddings", {"input": [[1], [50257]]}, "`input[1]` holds a token id outside"),
        ("/v1/embeddings", {"input": [1, "a"]}, "flat list of integers"),
        ("/v1/embeddings", {"input": " a" * 1025}, "`input` has 1025 tokens"),
        ("/v1/embeddings", {"input": "a", "dimensions": 64}, "can only be 768"),
        ("/v1/embeddings", {"input": [[9906]], "model": "text-embedding-ada-002"}, "check_embedding_ctx_length"),
        ("/v1/embeddings", {"input": "a", "normalize": False}, "`normalize` is not supported"),
        ("/classify", {"input": "a"}, "no classification head"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_its_cause(http, path, body, message):
    response = http.post(path, content=json.dumps(body))
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


def test_nothing_more_is_done_for_a_client_that_has_left(server, http):
    with ThreadPoolExecutor() as pool, httpx.Client(base_url=server.url) as leaving:
        before = metric(http, "vllm:iteration_tokens_total_sum")
        aborted = metric(http, "vllm:request_success_total", finished_reason="abort")
        asking = pool.submit(leaving.post, "/score", json={"text": " a" * 250_000}, timeout=httpx.Timeout(60, read=1))
        wait_until(lambda: metric(http, "gpt2:request_memory_bytes") > 20e6)
        assert isinstance(asking.exception(), httpx.ReadTimeout)
    gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting", "gpt2:request_memory_bytes")
    wait_until(lambda: not any(metric(http, name) for name in gauges))
    assert metric(http, "vllm:iteration_tokens_total_sum") - before < 250_000
    assert metric(http, "vllm:request_success_total", finished_reason="abort") == aborted + 1


def test_a_classifier_is_served_with_its_labels(tmp_path):
    save_classifier(tmp_path, id2label={0: "bad", 1: "good"})
    with LLM(tmp_path) as llm:
        expected = llm.classify(["fine", "awful"])
    with launch(str(tmp_path)) as server, httpx.Client(base_url=server.url, timeout=60) as http:
        reply = post(http, "/classify", model="any", input=["fine", "awful"])
        assert reply["data"] == [
            {"index": index, "num_classes": 2, **msgspec.structs.asdict(each)} for index, each in enumerate(expected)
        ]
        assert (reply["object"], reply["usage"]["prompt_tokens"]) == ("list", 9)
        assert metric(http, "vllm:e2e_request_latency_seconds_count") == 2
        assert post(http, "/classify", input="fine", use_activation=False)["data"][0]["probs"] == expected[0].logits
        for path in ("/generate", "/v1/completions"):
            refusal = http.post(path, json={"prompt": "fine"})
            assert refusal.status_code == 400
            assert "it is a classifier" in refusal.text


def test_a_text_that_overflows_fails_only_its_own_request(tmp_path):
    network = overflowing_network()
    network.wte.weight.clamp_(max=1e30)  # or the checkpoint would be refused
    save_folder(network, TOKENIZER.vocabulary, tmp_path)
    with launch(str(tmp_path)) as server, httpx.Client(base_url=server.url, timeout=60) as http:
        alone = post(http, "/score", text="fine")
        with ThreadPoolExecutor() as pool:
            scoring = pool.submit(http.post, "/score", json={"text": ["fine"] * 200 + ["not! fine"]})
            embedding = pool.submit(http.post, "/v1/embeddings", json={"input": ["not! fine"]})
            assert post(http, "/score", text="fine") == alone
        assert (scoring.result().status_code, embedding.result().status_code) == (500, 500)
        assert "`text[200]`" in scoring.result().text
        assert "`input[0]`" in embedding.result().text
        assert metric(http, "vllm:request_success_total", finished_reason="error") == 202
