"""Models that are legal, and hard on an engine."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch
import uvloop

import model
from app.api.engine_client import AsyncGeneration, SocketClient
from app.api.metrics import MODEL_METRICS
from app.commands.launch import launch
from model import LLM, SamplingParams
from model.engine.prepare import prepare
from model.engine.request import StepOutput
from model.engine.stats import Stats
from model.errors import NotFiniteError
from tests.client import COUNTING, events, metric, post
from tests.steps import random_network


def test_distilgpt2_gets_past_the_last_positions_of_its_context():
    """It nearly always ends the text there."""
    prompt = model.load_tokenizer().encode("The river ran past the mill, and the miller counted his sacks. " * 80)[
        :1005
    ]
    with LLM("distilgpt2") as llm:
        choices = llm.generate(prompt, max_tokens=30, sliding_window=True, n=8, seed=0, top_k=40).choices
    assert sum(choice.finish_reason == "length" for choice in choices) >= 7


def test_a_value_channel_far_beyond_fp16_changes_no_token():
    network = model.load("distilgpt2").requires_grad_(False)
    ids = torch.tensor([model.load_tokenizer().encode(COUNTING)])
    expected = network.generate(ids, 12, temperature=0)[0, ids.shape[1] :].tolist()
    attention = network.h[0].attn
    channel = 2 * 768 + 5
    attention.c_attn.weight[channel] *= 150_000
    attention.c_attn.bias[channel] *= 150_000
    attention.c_proj.weight[:, 5] /= 150_000
    with LLM(network) as llm:
        assert not llm.info.backend.startswith("plain")
        assert llm.generate(COUNTING, max_tokens=12, temperature=0).token_ids == expected


def test_a_text_that_overflows_fails_alone_with_an_error(tmp_path):
    network = random_network(vocab_size=5000, context=64, width=32, layers=2, heads=2, tied_head=False)
    network.wte.weight[7, :2] = torch.tensor([3e38, -3e38])  # finite, but its square is not
    model.save(network, tmp_path)
    innocent = {"prompt": list(range(100, 140)), "max_tokens": 9, "seed": 1, "logprobs": 1, "logit_bias": {"7": -100}}
    with launch(str(tmp_path)) as server, httpx.Client(base_url=server.url, timeout=60) as http:
        assert "plain" not in http.get("/info").json()["backend"]
        expected = post(http, "/generate", **innocent, cache_salt="alone")
        for options in ({}, {"echo": True, "logprobs": 2, "max_tokens": 0}, {"stream": True}):
            response = http.post("/generate", json={"prompt": [*innocent["prompt"], 7, 8], **options})
            assert (response.status_code, response.json()["error"]["code"]) == (500, "not_finite")
        *tokens, last = events(http, "/generate", prompt=[1], logit_bias={"7": 100}, logprobs=1)
        assert "NaN or infinity" in last["error"]["message"]
        assert all(event["token_id"] == 7 for event in tokens)
        assert post(http, "/generate", **innocent) == expected
        assert metric(http, "vllm:request_success_total", finished_reason="error") == pytest.approx(4)


def test_a_stream_gets_the_tokens_that_arrive_together_with_its_error():
    with LLM(random_network(vocab_size=50, context=16, width=32, layers=1, heads=2)) as llm:
        info = llm.info

    async def read():
        client = SocketClient(Stats(MODEL_METRICS))
        client.model.set_result(info)
        client.send = lambda message: None
        request = prepare([[1]], SamplingParams(max_tokens=9), info, streamed=True)
        generation = AsyncGeneration(client, request, arrived_at=0, streamed=True)
        client.submit(generation)
        client.deliver(StepOutput(ids=[0], tokens=[7]))
        client.deliver(StepOutput(endings=[(0, "not_finite")]))
        [(completion, positions)] = await generation.next_news()
        assert [completion.tokens[position] for position in positions] == [7]
        with pytest.raises(NotFiniteError):
            await generation.next_news()

    with ThreadPoolExecutor(1) as pool:  # Playwright may hold this thread's event loop
        pool.submit(uvloop.run, read()).result()
