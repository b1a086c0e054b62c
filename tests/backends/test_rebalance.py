"""Models that are ordinary in fp32, but hold a channel that 16-bit numbers cannot."""

from copy import deepcopy

import pytest
import torch

import model
from model.backends.choose import open_kernels
from model.backends.probe import logits_in_pieces, mean_kl
from model.backends.rebalance import rebalance
from model.backends.step import Capacity
from model.backends.weights import convert_network
from model.errors import UserError
from tests.backends.kernels import KERNELS
from tests.steps import random_network

SHAPE = {"vocab_size": 65, "context": 16, "width": 32, "layers": 1, "heads": 2, "activation": "relu"}
TOKENS = list(range(10))


def scale_output(module, channel, factor):
    module.weight[channel] *= factor
    module.bias[channel] *= factor


def skew(network, pair, factor):
    """Multiplies one channel by `factor` where it is written, and divides it where it is read."""
    block = network.h[0]
    width = network.config.width
    if pair == "keys":
        scale_output(block.attn.c_attn, width + 3, factor)
        scale_output(block.attn.c_attn, 3, 1 / factor)
        return
    writer, channel, reader = {
        "values": (block.attn.c_attn, 2 * width + 3, block.attn.c_proj),
        "mlp": (block.mlp.c_fc, 3, block.mlp.c_proj),
        "ln_1": (block.ln_1, 3, block.attn.c_attn),
        "ln_2": (block.ln_2, 3, block.mlp.c_fc),
        "ln_f": (network.ln_f, 3, network.lm_head),
    }[pair]
    scale_output(writer, channel, factor)
    reader.weight[:, 3] /= factor


def rebalanced(network):
    copy = convert_network(network, lambda weight: weight)
    rebalance(copy)
    return copy


@pytest.mark.parametrize("factor", [150_000, 1 / 150_000])
@pytest.mark.parametrize("pair", ["keys", "values", "mlp", "ln_1", "ln_2", "ln_f"])
def test_each_pair_comes_back_into_range_with_the_same_bits(pair, factor):
    network = random_network(**SHAPE, tied_head=False)
    skew(network, pair, factor)
    before = deepcopy(network.state_dict())
    balanced = rebalanced(network)
    assert max(parameter.abs().max() for parameter in balanced.parameters()) < 10
    assert torch.equal(balanced(torch.tensor([TOKENS])), network(torch.tensor([TOKENS])))
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


def test_a_tied_head_is_rebalanced_without_its_embedding():
    network = random_network(**SHAPE)
    scale_output(network.ln_f, 3, 1e4)
    balanced = rebalanced(network)
    assert balanced.ln_f.weight.max() < 200
    assert torch.equal(balanced(torch.tensor([TOKENS])), network(torch.tensor([TOKENS])))


@pytest.mark.parametrize("factor", [1e9, torch.nan])
def test_values_that_cannot_be_bounded_are_refused(factor):
    network = random_network(**SHAPE)
    scale_output(network.h[0].attn.c_attn, 70, factor)
    with pytest.raises(UserError, match="too large for 16-bit"):
        rebalanced(network)


@pytest.mark.parametrize("device", KERNELS)
def test_the_kernels_serve_a_model_with_every_pair_skewed(device):
    network = random_network(**SHAPE, tied_head=False)
    for pair, factor in {"keys": 1e-5, "values": 150_000, "mlp": 1e6, "ln_1": 1e5, "ln_2": 1e-6, "ln_f": 1e5}.items():
        skew(network, pair, factor)
    backend = open_kernels(network, Capacity(1, 16, 16, 1, 65), device, 1, "int12")
    assert mean_kl(network(torch.tensor([TOKENS]))[0], logits_in_pieces(backend, TOKENS, 16, 16)) < 5e-5


def test_real_weights_are_not_copied_and_serve_with_a_value_channel_150000_times_larger():
    network = model.load("gpt2").requires_grad_(False)
    pairs = zip(network.parameters(), rebalanced(network).parameters(), strict=True)
    assert all(theirs.data_ptr() == ours.data_ptr() for theirs, ours in pairs)

    network.h[0] = deepcopy(network.h[0])
    skew(network, "values", 150_000)
    tokens = [3198, 11, 734, 11, 1115, 11]  # "One, two, three,"
    backend = open_kernels(network, Capacity(1, 16, 16, 64, 50257), "cpu", 2, "int12")
    assert mean_kl(network(torch.tensor([tokens]))[0], logits_in_pieces(backend, tokens, 16, 1024)) < 5e-5
