"""The check at start-up notices a back end that is broken in any one place."""

from dataclasses import replace

import pytest
import torch

from model.backends.plain import PlainBackend
from model.backends.probe import probe
from model.backends.step import PAGE, Capacity
from model.errors import UserError
from tests.steps import random_network

CAPACITY = Capacity(slots=4, rows=256, picks=32, pages=12, vocab_size=65)
BUCKETS = (16, 32, 64, 128, 256)


@pytest.fixture
def network():
    return random_network(vocab_size=65, context=100, width=32, layers=1, heads=2)


@pytest.fixture
def backend(network):
    backend = PlainBackend(network, CAPACITY, "cpu")
    backend.buckets = BUCKETS
    backend.overlapped = True
    return backend


def spoil_logits(backend, spoil):
    forward = backend.forward

    def spoiled_forward(step):
        logits = forward(step)
        spoil(step, logits)
        return logits

    backend.forward = spoiled_forward


@pytest.mark.parametrize("limits", [{}, {"slots": 1, "pages": 7}, {"slots": 1, "rows": 1, "picks": 1}], ids=str)
def test_a_sound_back_end_passes_within_its_capacity(network, backend, limits):
    capacity = replace(CAPACITY, **limits)

    def check_limits(step, _):
        assert len(step.tokens) <= capacity.rows
        assert len(step.picks) <= capacity.picks
        assert step.slots.max() < capacity.slots
        assert step.page_table.max() < capacity.pages

    spoil_logits(backend, check_limits)
    assert probe(backend, network, capacity)


@pytest.mark.parametrize("bucket", BUCKETS[1:])
def test_one_bit_in_the_last_rows_of_one_bucket_is_noticed(network, backend, bucket):
    def spoil(step, logits):
        if bucket // 2 < len(step.tokens) <= bucket:
            late = torch.from_numpy(step.picks >= bucket // 2)
            logits[late, 0] = logits[late, 0].nextafter(torch.tensor(0.0))

    spoil_logits(backend, spoil)
    assert not probe(backend, network, CAPACITY)


@pytest.mark.parametrize("position", [PAGE, 64], ids=["second page", "second block of keys"])
def test_wrong_logits_from_a_position_on_are_noticed(network, backend, position):
    def spoil(step, logits):
        logits[torch.from_numpy(step.positions[step.picks] >= position)] *= -1

    spoil_logits(backend, spoil)
    with pytest.raises(UserError, match="differ from plain PyTorch"):
        probe(backend, network, CAPACITY)


def test_a_token_that_is_not_fed_back_is_noticed(network, backend):
    draw = backend.draw

    def forgetful_draw(step):
        drawn = draw(step)
        backend.last_drawn += 1
        return drawn

    backend.draw = forgetful_draw
    with pytest.raises(UserError, match="does not reach the next step"):
        probe(backend, network, CAPACITY)


@pytest.mark.parametrize(
    ("method", "result", "message"),
    [
        ("draw", torch.tensor([65]), "sampler"),
        ("forward_and_draw", torch.tensor([0]), "sampler"),
        ("logprobs", torch.zeros(1, 65), "log-probabilities"),
    ],
)
def test_a_wrong_draw_or_logprob_is_noticed(network, backend, method, result, message):
    setattr(backend, method, lambda _: result)
    with pytest.raises(UserError, match=message):
        probe(backend, network, CAPACITY)


@pytest.mark.parametrize("position", [0, 40])
def test_a_model_that_overflows_is_not_held_against_the_back_end(network, position):
    network.wpe.weight[position] = torch.nan
    assert probe(PlainBackend(network, CAPACITY, "cpu"), network, CAPACITY)
