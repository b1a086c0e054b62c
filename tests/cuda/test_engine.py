"""The whole engine on the CUDA back end, where the host runs a step ahead."""

import pytest
import torch

from app.engine.engine import Engine
from app.engine.messages import Options, Prompt, Submit
from app.engine.scheduler import Scheduler
from app.metrics import Ledger
from model.backends.cuda.backend import CudaBackend
from model.backends.step import Capacity
from tests.steps import random_network

PROMPT = list(range(3, 22))
REQUESTS = [
    (PROMPT, Options(max_tokens=3, temperature=0, logprobs=2, prompt_logprobs=1)),
    (PROMPT, Options(max_tokens=3, top_p=0.9, repetition_penalty=2, logit_bias={5: 3})),
    ([7], Options(max_tokens=3, typical_p=0.5, no_repeat_ngram_size=1)),
]


def run(engine, numbers, tenant):
    results = {number: ([], []) for number in numbers}
    for number in numbers:
        prompt, options = REQUESTS[number]
        engine.submit(0, Submit(number, [Prompt(prompt)], options, tenant=tenant))
    while engine.busy:
        for update in engine.advance().values():
            for id, token in zip(update.ids, update.tokens, strict=True):
                results[id][0].append(token)
            for id, score in update.prompt_scores + update.scores:
                results[id][1].append(score.logprob)
    return results


def test_requests_give_the_same_results_alone_and_together(device):
    network = random_network(vocab_size=60, context=32, width=32, layers=1, heads=1)
    capacity = Capacity(3, 16, 16, 9, 60)
    engine = Engine(CudaBackend(network, capacity, device), Scheduler(capacity, 32, None, 9, 0), 10, Ledger())
    together = run(engine, [0, 1, 2], b"together")
    assert together == {number: run(engine, [number], b"%d" % number)[number] for number in range(3)}

    tokens, logprobs = together[0]
    ids = torch.tensor(PROMPT + tokens)
    exact = network(ids[None, :-1])[0].log_softmax(1)
    assert tokens == exact[-3:].argmax(1).tolist()
    assert logprobs == pytest.approx(exact[range(len(exact)), ids[1:]].tolist(), abs=0.01)
