from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from model.backends.plain import PlainBackend
from model.backends.plain.tiles import GPU_TILES
from model.backends.step import LAST_DRAWN, Capacity
from model.networks.bigram import Bigram
from model.networks.sampling import filtered
from tests.backends.overflow import assert_overflow_is_contained, network_with_a_bad_token
from tests.steps import draws, page_table, random_network, step

SHAPE = {"vocab_size": 65, "context": 150, "width": 32, "layers": 2, "heads": 2}


@pytest.fixture(params=["own tiles", "as on a GPU"])
def build(request, device):
    """Returns a back end whose unused memory holds NaN, and its page table."""

    def build(network, slots=20, picks=256, vocab_size=None):
        table = page_table(slots, network.config.context)
        capacity = Capacity(slots, 256, picks, table.size, vocab_size or network.config.vocab_size)
        backend = PlainBackend(network, capacity, device)
        if request.param == "as on a GPU":
            backend.sizes = GPU_TILES
            backend.overlapped = True
        backend.cache.fill_(torch.nan)
        backend.logits.fill_(torch.nan)
        backend.overflowed.fill_(True)
        return backend, table

    return build


def text(length, seed=0):
    return np.random.default_rng(seed).integers(SHAPE["vocab_size"], size=length).tolist()


def run(backend, table, *chunks, **options):
    return backend.forward(step(table, *chunks, **options)).to("cpu", copy=True)


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "relu", "bias": False, "qkv_bias": False},
        {"activation": "gelu_erf", "tied_head": False, "head_bias": True},
        {"scale_by_layer": True, "scale_by_head_width": False},
        {"width": 50, "mlp_width": 77},
        {"layers": 0},
    ],
    ids=str,
)
def test_the_logits_are_the_networks(build, options):
    network = random_network(**SHAPE | options)
    backend, table = build(network, vocab_size=60)
    tokens = text(150)
    expected = network(torch.tensor([tokens]))[0, :, :60]
    assert run(backend, table, (3, 0, tokens[:5]), picks=[]).shape == (0, 60)
    torch.testing.assert_close(run(backend, table, (3, 5, tokens[5:])), expected[5:], rtol=0, atol=1e-4)
    logprobs = backend.logprobs(np.array([7, 0], np.int32)).cpu()
    torch.testing.assert_close(logprobs, expected[[12, 5]].log_softmax(1), rtol=0, atol=1e-4)


def test_a_bigram_looks_up_its_picks(build):
    network = Bigram(Bigram.config_for(65)).requires_grad_(False)
    backend, table = build(network)
    assert torch.equal(run(backend, table, (0, 0, [4, 5, 6]), picks=[2, 0]), network(torch.tensor([6, 4])))
    backend.copy_page(0, 1)


@pytest.mark.parametrize(("options", "threads"), [({"width": 50, "mlp_width": 77}, 1), ({"width": 384}, 5)], ids=str)
def test_chunks_and_neighbours_change_no_bit(build, request, options, threads):
    """With these widths and threads, tensors end and are shared out in the middle of the CPU's vectors."""
    usual_threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(usual_threads))
    torch.set_num_threads(threads)
    backend, table = build(random_network(**SHAPE | options | {"layers": 1}))
    tokens = text(150)
    whole = run(backend, table, (0, 0, tokens))

    parts = []
    start = 0
    for length, neighbours in [(1, 0), (21, 3), (41, 17), (1, 1), (1, 0), (70, 15), (15, 6)]:
        others = [(slot, 0, text(1, slot)) for slot in range(2, 2 + neighbours)]
        parts.append(run(backend, table, *others, (1, start, tokens[start : start + length]))[neighbours:])
        start += length
    assert torch.equal(torch.cat(parts), whole)


@pytest.mark.parametrize("layers", [1, 2])
def test_a_row_that_is_not_finite_spoils_only_what_follows_it(build, layers):
    assert_overflow_is_contained(*build(network_with_a_bad_token(**SHAPE | {"layers": layers})))


def test_last_drawn_stands_for_each_slots_own_token(build):
    backend, table = build(random_network(**SHAPE))
    backend.overlapped = True
    first = step(table, (2, 0, [5]), (0, 0, [5]), draw=draws([1, 1]))
    backend.forward(first)[[0, 1], [11, 22]] += 1000
    assert backend.draw(first).tolist() == [11, 22]
    unseen = run(backend, table, (0, 1, [LAST_DRAWN]), (2, 1, [LAST_DRAWN]))
    assert torch.equal(unseen, run(backend, table, (0, 1, [22]), (2, 1, [11])))


def draw_from(backend, table, logits, keys, **filters):
    batch = step(table, (0, 0, [0]), picks=[0] * len(keys), draw=draws(keys, **filters))
    backend.forward(batch)[:] = logits
    return backend.draw(batch).tolist()


@pytest.mark.parametrize(
    "filters", [{}, {"top_k": 3, "top_p": 0.7}, {"min_p": 0.3}, {"temperature": 2.0, "typical_p": 0.5}], ids=str
)
def test_draws_have_the_filtered_distribution(build, filters):
    count = 1024
    logits = torch.full((65,), -torch.inf)
    logits[[64, 0, 7, 8, 30, 31]] = torch.tensor([0.3, 0.25, 0.2, 0.12, 0.08, 0.05]).log() - 100
    expected = filtered(logits, **{"temperature": 1.0} | filters).softmax(-1) * count
    tokens = draw_from(*build(random_network(**SHAPE), picks=count), logits, range(-count // 2, count // 2), **filters)
    seen = torch.tensor(tokens).bincount(minlength=65)
    assert ((seen - expected).abs() <= 3.5 * (expected * (1 - expected / count)).sqrt()).all()


def test_each_row_obeys_only_its_own_settings_and_key(build):
    backend, table = build(random_network(**SHAPE))
    logits = torch.randn(21, 65, generator=torch.Generator().manual_seed(0))
    filters = {"temperature": [0, 1, 1] * 7, "top_k": [0, 5, 0] * 7, "typical_p": [1, 1, 0.8] * 7}
    together = draw_from(backend, table, logits, range(21), **filters)
    for row, token in enumerate(together):
        own = {name: values[row] for name, values in filters.items()}
        assert draw_from(backend, table, logits[row], [row], **own) == [token]
    assert together[::3] == logits[::3].argmax(1).tolist()


def test_another_thread_can_step_and_the_global_generator_is_left_alone(build):
    network = random_network(**SHAPE, dropout=0.5).train().requires_grad_(True)
    state = torch.get_rng_state()
    backend, table = build(network)
    batch = step(table, (0, 0, text(9)), picks=[8], draw=draws([1]))
    with ThreadPoolExecutor(1) as pool:
        elsewhere = pool.submit(lambda: backend.forward_and_draw(batch).tolist()).result()
    assert elsewhere == backend.forward_and_draw(batch).tolist()
    assert not backend.logits.requires_grad
    assert torch.equal(torch.get_rng_state(), state)
