"""The real weights at the server's own capacity, which is too much for the interpreter."""

import pytest
import torch
from huggingface_hub.constants import HF_HUB_OFFLINE

import model
from model.backends.probe import mean_kl
from model.backends.step import LAST_DRAWN
from model.errors import UserError
from tests.cuda.backends import build
from tests.steps import draws, step

pytestmark = pytest.mark.gpu

PROMPT = [3198, 11, 734, 11, 1115, 11]  # "One, two, three,"


@pytest.fixture(scope="module")
def gpt2():
    try:
        network = model.load("gpt2").requires_grad_(False)
    except UserError:
        if not HF_HUB_OFFLINE:
            raise
        pytest.skip("gpt2 is not cached")
    return network, *build(network, "cuda", slots=8, rows=2048, picks=256)


def generate(backend, table, count, temperature):
    """Queues every step and its copy to the host before waiting for any."""
    copies = []
    start = 0
    tokens = PROMPT
    for key in range(count):
        batch = step(table, (0, start, tokens), picks=[len(tokens) - 1], draw=draws([key], temperature))
        copies.append(backend.forward_and_draw(batch).to("cpu", non_blocking=True))
        start += len(tokens)
        tokens = [LAST_DRAWN]
    torch.cuda.synchronize()
    return torch.cat(copies).tolist()


@pytest.mark.parametrize("temperature", [0, 1e-6, 1e-3])
def test_replayed_steps_continue_the_text(gpt2, temperature):
    _, backend, table = gpt2
    assert generate(backend, table, 3, temperature) == [1440, 11, 1936]  # " four, five"


def test_mean_kl_from_fp32(gpt2):
    network, backend, table = gpt2
    tokens = PROMPT + generate(backend, table, 250, temperature=1)
    fast = backend.forward(step(table, (1, 0, tokens)))
    assert mean_kl(network(torch.tensor([tokens]))[0], fast) < 5e-5


def test_every_bucket_gives_the_same_bits(gpt2):
    """Each has its own graph and tilings."""
    _, backend, table = gpt2
    alone = backend.forward(step(table, (0, 0, PROMPT))).clone()
    for rows in backend.buckets:
        others = [(slot, 0, [13] * (rows // 4 - 2)) for slot in range(1, 5)]
        batch = step(table, *others, (0, 0, PROMPT), picks=range(rows - 8, rows - 2))
        assert torch.equal(backend.forward(batch), alone), rows
