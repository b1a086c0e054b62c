"""The CPU kernels against the plain network, on random weights."""

import numpy as np
import pytest
import torch

from model.backends.choose import mean_kl
from model.backends.cpu.backend import CpuBackend
from model.backends.plain import PlainBackend
from model.backends.step import Capacity, pages_for
from tests.steps import page_table, random_network, step

SMALL = {"vocab_size": 203, "context": 70, "width": 128, "layers": 2, "heads": 2}


def build(weights="int12", threads=2, vocab=None, **changes):
    network = random_network(**SMALL | changes)
    config = network.config
    capacity = Capacity(3, 160, 160, 3 * pages_for(config.context), vocab or config.vocab_size)
    tokens = torch.randint(capacity.vocab_size, (config.context,)).tolist()
    return network, CpuBackend(network, capacity, threads, weights), page_table(3, config.context), tokens


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"activation": "gelu_erf"},
        {"activation": "relu"},
        {"bias": False},
        {"qkv_bias": False},
        {"tied_head": False},
        {"eps": 0.1},
        {"scale_by_layer": True},
        {"scale_by_head_width": False, "heads": 16},
        {"mlp_width": 72},
        {"width": 36, "heads": 3},
        {"width": 384, "heads": 3},
        {"vocab_size": 5, "context": 3},
        *({"width": width, "heads": width // 64, "layers": 1} for width in (768, 1024, 1280, 1600)),
    ],
    ids=str,
)
def test_every_option_and_shape_matches_the_plain_network(changes):
    network, backend, table, tokens = build("int16", **changes)
    exact = network(torch.tensor([tokens]))[0]
    torch.testing.assert_close(backend.forward(step(table, (1, 0, tokens))), exact, atol=0.006, rtol=0)


@pytest.mark.parametrize(("weights", "limit"), [("int16", 1e-6), ("int12", 1e-5), ("int8", 2e-3)])
@pytest.mark.parametrize("piece", [1, 70])
def test_each_format_is_as_close_as_its_bits_allow(weights, limit, piece):
    network, backend, table, tokens = build(weights)
    steps = [step(table, (0, start, tokens[start : start + piece])) for start in range(0, 70, piece)]
    logits = torch.cat([backend.forward(one).clone() for one in steps])
    assert mean_kl(network(torch.tensor([tokens]))[0], logits) < limit


@pytest.mark.parametrize("weights", ["int16", "int12", "int8"])
def test_a_row_has_the_same_bits_however_it_is_batched(weights):
    _, backend, table, tokens = build(weights)
    whole = backend.forward(step(table, (0, 0, tokens))).clone()
    for size in (1, 2, 3, 7, 29):
        pieces = [backend.forward(step(table, (1, i, tokens[i : i + size]))).clone() for i in range(0, 70, size)]
        assert torch.equal(torch.cat(pieces), whole)
    crowd = step(table, (2, 0, tokens[::-1][:33]), (1, 0, tokens), (0, 0, [7]), picks=[102, 40, 103, 33])
    assert torch.equal(backend.forward(crowd)[[0, 1, 3]], whole[[69, 7, 0]])
    _, alone, _, _ = build(weights, threads=1)
    assert torch.equal(alone.forward(step(table, (0, 0, tokens))), whole)


def test_unused_cache_slots_may_hold_nan():
    _, backend, table, tokens = build()
    clean = backend.forward(step(table, (0, 0, tokens[:21]))).clone()
    backend.memory.cache.view(np.float16)[:] = np.nan
    assert torch.equal(backend.forward(step(table, (0, 0, tokens[:21]))), clean)


@pytest.mark.parametrize("plain", [False, True])
def test_a_copied_page_serves_another_sequence_and_outlives_a_rest(plain):
    network, backend, table, tokens = build()
    if plain:
        backend = PlainBackend(network, Capacity(3, 160, 160, table.size, 203), "cpu")
    assert len(backend.forward(step(table, (0, 0, tokens[:12]), picks=[]))) == 0
    backend.copy_page(int(table[0, 0]), int(table[1, 0]))
    backend.rest([page for page in range(table.size) if page != table[1, 0]])
    logits = backend.forward(step(table, (1, 12, tokens[12:20])))
    assert mean_kl(network(torch.tensor([tokens[:20]]))[0, 12:], logits) < (1e-9 if plain else 1e-5)


def test_extreme_weights_and_activations_do_not_overflow_the_sums():
    """Weights and activations of one size and the same signs make the largest sum that there can be."""
    network = random_network(**SMALL | {"width": 512, "layers": 1, "tied_head": False})
    signs = torch.tensor([1.0, -1.0]).repeat(256)
    network.wte.weight[:] = 1000 * signs
    network.ln_f.weight[:] = 1
    network.lm_head.weight[:] = torch.outer(signs[:203], signs)
    backend = CpuBackend(network, Capacity(1, 8, 8, 5, 203), 1, "int16")
    logits = backend.forward(step(page_table(1, 70), (0, 0, [1, 2])))
    torch.testing.assert_close(logits, network(torch.tensor([[1, 2]]))[0], atol=0.1, rtol=0)
    assert logits.abs().min() > 500


def test_padding_rows_are_left_out():
    network, backend, table, tokens = build("int16", vocab=190)
    logits = backend.forward(step(table, (0, 0, tokens[:4])))
    torch.testing.assert_close(logits, network(torch.tensor([tokens[:4]]))[0, :, :190], atol=0.006, rtol=0)
