import pytest
import torch

import model
from model import Bigram, UserError
from model.networks.sampling import sample
from tests.steps import random_network

SMALL = {"vocab_size": 50, "context": 12, "width": 32, "layers": 2, "heads": 4}
PROMPTS = torch.arange(45).view(3, 15)


def counter():
    """A bigram that is sure of the next number."""
    network = Bigram(Bigram.config_for(50))
    network.token_embedding_table.weight.data = 100 * torch.eye(50).roll(1, dims=1)
    return network


@pytest.mark.parametrize("length", [1, 5, 12, 15])
@pytest.mark.parametrize(
    "options",
    [{"temperature": 0}, {}, {"temperature": 2, "top_k": 4}, {"top_p": 0.5}, {"min_p": 0.3}, {"typical_p": 0.5}],
)
def test_the_cache_gives_what_rereading_the_newest_window_gives(length, options):
    network = random_network(**SMALL, scale_by_layer=True)
    generator = torch.Generator().manual_seed(7)
    expected = PROMPTS[:, :length]
    for _ in range(16):
        token = sample(network(expected[:, -12:])[:, -1], **options, generator=generator)
        expected = torch.cat([expected, token[:, None]], dim=1)
    assert network.generate(PROMPTS[:, :length], 16, seed=7, **options).equal(expected)


def test_gpt2_continues_as_in_transformers(reference):
    ids = torch.tensor([model.load_tokenizer("gpt2").encode("One, two, three,")])
    expected = reference.generate(ids, max_new_tokens=6, do_sample=False)
    assert model.load("gpt2").generate(ids, 6, temperature=0).equal(expected)


def test_each_token_is_read_once_and_the_head_sees_one_position():
    network = random_network(**SMALL)
    read = []
    scored = []
    network.wte.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].shape[1]))
    network.lm_head.register_forward_pre_hook(lambda _, inputs: scored.append(inputs[0].shape[1]))
    network.generate(PROMPTS[:, :10], 5)
    assert (read, scored) == ([10, 1, 1, 12, 12], [1] * 5)


def test_the_mode_and_the_global_generator_are_left_alone():
    network = random_network(**SMALL, dropout=0.5)
    expected = network.generate(PROMPTS, 8, seed=1)
    random_state = torch.get_rng_state()
    assert network.train().generate(PROMPTS, 8, seed=1).equal(expected)
    assert network.training
    assert torch.get_rng_state().equal(random_state)


def test_rows_end_separately():
    tokens = counter().generate(torch.tensor([[5, 3], [0, 1]]), 20, eos_id=5)
    assert tokens.tolist() == [[5, 3, 4, 5, 5, 5], [0, 1, 2, 3, 4, 5]]


def test_padding_rows_can_be_left_out():
    assert counter().generate(torch.tensor([[0]]), 40, vocab_size=4, seed=0).max() == 3


@pytest.mark.parametrize("options", [{}, {"top_p": 0.5, "min_p": 0.1, "typical_p": 0.5}])
def test_temperatures_beyond_the_range_of_floats(options):
    network = random_network(**SMALL)
    assert network.generate(PROMPTS, 4, temperature=1e-50, **options).equal(network.generate(PROMPTS, 4, temperature=0))
    assert network.generate(PROMPTS, 4, temperature=1e300, **options).shape == (3, 19)


def test_no_new_tokens():
    assert counter().generate(PROMPTS, 0).equal(PROMPTS)


@pytest.mark.parametrize(
    ("ids", "options", "cause"),
    [
        (PROMPTS[0], {}, "batch, tokens"),
        (PROMPTS[:, :0], {}, "batch, tokens"),
        (PROMPTS + 6, {}, "outside 0 to 49"),
        (PROMPTS, {"temperature": -1}, "temperature"),
        (PROMPTS, {"top_p": 2}, "top_p"),
        ("hi", {}, "must be a tensor, not a str"),
        ([[1, 2]], {}, "must be a tensor, not a list"),
        (PROMPTS, {"max_new_tokens": 2.5}, "max_new_tokens"),
        (PROMPTS, {"temperature": "hot"}, "temperature"),
        (PROMPTS, {"temperature": float("nan")}, "temperature"),
        (PROMPTS, {"top_k": None}, "top_k"),
        (PROMPTS, {"seed": 2**64}, "seed"),
        (PROMPTS, {"vocab_size": 0}, "vocab_size"),
        (PROMPTS, {"eos_id": [1, 2]}, "eos_id"),
        (PROMPTS, {"do_sample": True}, "do_sample.*it takes ids, max_new_tokens"),
    ],
)
def test_refusals(ids, options, cause):
    with pytest.raises(UserError, match=cause):
        counter().generate(ids, **options)
