"""The whole engine on the CUDA back end, where the host runs a step ahead."""

import pytest
import torch

from model.backends.cuda.backend import CudaBackend
from model.backends.step import Capacity
from tests.engine.rig import Rig
from tests.steps import random_network

PROMPT = list(range(3, 22))
REQUESTS = [
    (PROMPT, {"temperature": 0, "logprobs": 2, "echo": True}),
    (PROMPT, {"top_p": 0.9, "repetition_penalty": 2, "logit_bias": {5: 3}}),
    ([7], {"typical_p": 0.5, "no_repeat_ngram_size": 1}),
]


def run(rig, requests, tenant):
    ids = [rig.submit(prompt, max_tokens=3, cache_salt=tenant, **options)[0] for prompt, options in requests]
    rig.finish()
    return [(rig.tokens[id], rig.prompt_logprobs[id] + rig.logprobs[id]) for id in ids]


def test_requests_give_the_same_results_alone_and_together(device):
    network = random_network(vocab_size=60, context=32, width=32, layers=1, heads=1)
    capacity = Capacity(3, 16, 16, 9, 60)
    rig = Rig(CudaBackend(network, capacity, device), capacity, context=32, end_ids=())
    together = run(rig, REQUESTS, "together")
    assert together == [run(rig, [request], f"alone {number}")[0] for number, request in enumerate(REQUESTS)]

    tokens, logprobs = together[0]
    ids = torch.tensor(PROMPT + tokens)
    exact = network(ids[None, :-1])[0].log_softmax(1)
    assert tokens == exact[-3:].argmax(1).tolist()
    assert logprobs == pytest.approx(exact[range(len(exact)), ids[1:]].tolist(), abs=0.01)
