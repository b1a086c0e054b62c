"""The real engine and back ends on a stream that runs nothing until it is waited for."""

import random

import numpy as np
import pytest
import torch

from model.backends.plain import PlainBackend
from model.backends.staging import Staging
from model.backends.step import Capacity
from tests.cuda.deferred_stream import DeferredStream
from tests.cuda.toy_backend import ToyBackend
from tests.engine.rig import Rig
from tests.steps import page_table, random_network, step

VOCAB = 40
CONTEXT = 64
OPTIONS = [
    {"top_k": 9, "top_p": 0.9, "min_p": 0.01, "typical_p": 0.9},
    {"repetition_penalty": 1.5},
    {"frequency_penalty": 0.5},
    {"no_repeat_ngram_size": 2},
    {"logit_bias": {5: 2.0}},
    {"min_tokens": 1},
    {"logprobs": 2},
    {"logprobs": 1, "echo": True},
]


@pytest.fixture
def stream(monkeypatch):
    return DeferredStream(monkeypatch)


@pytest.fixture(params=["cuda", "plain"])
def build(request, stream):
    network = random_network(vocab_size=VOCAB, context=CONTEXT, width=16, layers=1, heads=1)

    def build(capacity):
        if request.param == "cuda":
            return ToyBackend(network, capacity, stream)
        backend = PlainBackend(network, capacity, "cpu")
        backend.overlapped = True
        backend.spare_rows = 0
        return backend

    build.requests = 60 if request.param == "cuda" else 12
    return build


def random_request(chance):
    """Prompts share their starts, so pages are reused and copied."""
    prompt = [chance.choice([1, 2])] * chance.randint(1, 35) + chance.choices(range(VOCAB), k=chance.randint(0, 15))
    options = {
        "max_tokens": chance.choice([1, 2, 9]),
        "temperature": chance.choice([0, 1]),
        "seed": chance.randrange(99),
    }
    for option in OPTIONS:
        if chance.random() < 0.15:
            options |= option
    return prompt, options


def outputs(rig, id):
    return rig.tokens[id], rig.prompt_logprobs[id], rig.logprobs[id]


def assert_overlap_changes_nothing(build, stream, sabotage=lambda rig: None):
    """Compares requests that come, go and are cancelled on the stream with each one alone, run at once."""
    chance = random.Random(0)
    requests = [random_request(chance) for _ in range(build.requests)]
    capacity = Capacity(slots=4, rows=40, picks=16, pages=12, vocab_size=VOCAB)
    alone = Rig(build(capacity), capacity, CONTEXT, end_ids=(3,), idle_pages=0)
    for prompt, options in requests:
        alone.submit(prompt, **options)
        alone.finish()

    together = Rig(build(capacity), capacity, CONTEXT, end_ids=(3,))
    sabotage(together)
    with stream:
        for prompt, options in requests:
            [id] = together.submit(prompt, **options)
            for _ in range(chance.randrange(3)):
                together.step()
            if chance.random() < 0.1:
                together.cancel(id)
        together.finish()
    for id in range(len(requests)):
        for found, expected in zip(outputs(together, id), outputs(alone, id), strict=True):
            assert found == (expected if id in together.endings else expected[: len(found)])
    assert len(together.endings) > 0.7 * len(requests)


def test_the_engine_gives_the_same_results_a_step_ahead(build, stream):
    assert_overlap_changes_nothing(build, stream)


def test_without_the_engines_wait_it_does_not(build, stream):
    def remove_wait(rig):
        for staging in rig.engine.stagings:
            staging._event.wait = lambda: None

    with pytest.raises((AssertionError, IndexError)):
        assert_overlap_changes_nothing(build, stream, remove_wait)


@pytest.mark.parametrize("waits", [True, False])
def test_a_back_end_refills_a_buffer_only_after_waiting_for_its_copy(build, stream, monkeypatch, waits):
    """Here nobody else waits, and the host is many steps ahead."""
    backend = build(Capacity(slots=1, rows=16, picks=16, pages=4, vocab_size=VOCAB))
    table = page_table(1, CONTEXT)
    tokens = [4, 8, 15, 16, 23, 32]
    expected = backend.forward(step(table, (0, 0, tokens))).log_softmax(1)
    backend.forward(step(table, (0, 0, [0] * 6)))
    if not waits:
        monkeypatch.setattr("model.backends.staging.Event.wait", lambda _: None)
    found = []
    with stream:
        for position, token in enumerate(tokens):
            backend.forward(step(table, (0, position, [token])))
            found.append(backend.logprobs(np.zeros(1, np.int32)))
    assert torch.allclose(torch.cat(found), expected) == waits


def test_a_step_without_edits_is_one_copy_in_one_graph_and_one_copy_out(stream):
    capacity = Capacity(slots=4, rows=16, picks=16, pages=16, vocab_size=VOCAB)
    network = random_network(vocab_size=VOCAB, context=CONTEXT, width=16, layers=1, heads=1)
    rig = Rig(ToyBackend(network, capacity, stream), capacity, CONTEXT, end_ids=())
    buffers = len(stream.pinned)
    rig.submit([1, 2, 3], max_tokens=5, top_k=5, typical_p=0.5)
    with stream:
        rig.step()
        rig.step()
        assert len(stream.queue) == 3  # the second step has not been waited for
        rig.finish()
    assert stream.log == ["copy_.default", "graph", "copy_.default"] * 5
    assert len(stream.pinned) == buffers


def test_staging_keeps_what_is_queued_when_it_grows(stream):
    staging = Staging(torch.device("cpu"))
    arrays = [np.full(200_000, number, np.int32) for number in range(4)]
    with stream:
        doubled = [staging.download(2 * staging.upload(array)) for array in arrays]
        staging.mark()
        staging.wait()
        assert [set(array.tolist()) for array in doubled] == [{0}, {2}, {4}, {6}]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [(lambda: torch.ones(1).item(), "wait for the card"), (lambda: torch.tensor([1, 2]), "pageable")],
)
def test_the_stream_refuses_what_would_make_the_host_wait(stream, mistake, message):
    with stream, pytest.raises(AssertionError, match=message):
        mistake()
