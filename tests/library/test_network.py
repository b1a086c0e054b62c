import math
import subprocess
import sys

import numpy as np
import pytest
import torch

import model
from model import Config, UserError
from tests.steps import random_network

SMALL = {"vocab_size": 50, "context": 16, "width": 32, "layers": 2, "heads": 4}
IDS = torch.arange(32).view(2, 16)


def test_importing_the_package_does_not_import_torch():
    script = "import sys, model; model.Config(), model.Tokenizer; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert all(callable(getattr(model, name)) for name in model.__all__)
    assert not hasattr(model, "nothing")


@pytest.mark.parametrize(
    ("size", "changes", "total", "without_embeddings"),
    [
        ("gpt2", {}, 124_439_808, 85_056_000),
        ("gpt2-xl", {}, 1_557_611_200, 1_475_561_600),
        ("gpt2", {"tied_head": False, "qkv_bias": False}, 163_009_536, 123_625_728),
    ],
)
def test_parameter_counts(size, changes, total, without_embeddings):
    with torch.device("meta"):
        network = model.build(size, **changes)
    assert (network.parameter_count(), network.parameter_count(embeddings=False)) == (total, without_embeddings)


def test_initialisation_is_gpt2s():
    torch.manual_seed(0)
    for name, parameter in model.build(Config(vocab_size=200, width=96, layers=3)).named_parameters():
        if parameter.ndim == 1:
            assert (parameter == (0 if name.endswith("bias") else 1)).all(), name
        else:
            assert parameter.std().item() == pytest.approx(0.02 / math.sqrt(6 if "c_proj" in name else 1), rel=0.05)


def test_a_config_round_trips_through_json():
    config = Config(**SMALL, mlp_width=7, activation="relu", tied_head=False, dropout=0.25)
    assert Config.from_json(config.to_json()) == config


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"n_embd": 64}', "n_embd"), ('{"width": "x"}', "width"), ('{"context": 0}', "context"), ("{", "JSON")],
)
def test_other_json_is_refused(text, cause):
    with pytest.raises(UserError, match=cause):
        Config.from_json(text)


def test_any_length_up_to_the_context():
    network = random_network(**SMALL)
    for length in (1, 5):
        torch.testing.assert_close(network(IDS[:, :length]), network(IDS)[:, :length])
    with pytest.raises(UserError, match="context of 16"):
        network(IDS.view(1, 32))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: model.build(n_layer=2), "no `n_layer`: use `layers`"),
        (lambda: Config(depth=2), "no `depth`: its fields are vocab_size"),
        (lambda: Config(100), "by name"),
        (lambda: Config(width="64"), "`width` is not valid: .* integer"),
        (lambda: Config(layers=2.5), "`layers` is not valid: .* integer"),
        (lambda: Config(bias="no"), "`bias` is not valid: .* boolean"),
        (lambda: Config(eps=-1), "`eps`"),
        (lambda: Config(eps=float("nan")), "`eps`"),
        (lambda: model.build({"layers": 2}), "model.Config or a size"),
        (lambda: model.GPT("gpt2"), "must be a model.Config"),
        (lambda: model.load(None), "name or path"),
        (lambda: model.load("gpt2", device="cuda"), "'device'"),
        (lambda: model.load("gpt2", heads="12"), "`heads`"),
        (lambda: model.save("folder", random_network(**SMALL)), "`network`"),
        (lambda: model.save(random_network(**SMALL)), "'folder'"),
        (lambda: model.data_loader("text", "gpt2"), "load_tokenizer"),
        (lambda: model.WindowDataset(["a", "b"], 1), "integer ids"),
    ],
)
def test_a_wrong_call_is_explained(call, cause):
    with pytest.raises(UserError, match=cause):
        call()


def test_numbers_of_numpy_and_pytorch_are_taken_as_python_s():
    config = Config(width=np.int64(32), heads=torch.tensor(2), dropout=np.float32(0.5), bias=0)
    assert Config.from_json(config.to_json()) == Config(width=32, heads=2, dropout=0.5, bias=False)


@pytest.mark.parametrize(
    ("ids", "cause"),
    [(IDS + 19, "outside 0 to 49"), (IDS - 1, "outside 0 to 49"), (IDS.float(), "integers"), ("hi", "a tensor")],
)
def test_wrong_ids_are_explained(ids, cause):
    for network in (random_network(**SMALL), model.Bigram(model.Bigram.config_for(50))):
        with pytest.raises(UserError, match=cause):
            network(ids)


def test_dropout_is_for_training_mode_only():
    network = random_network(**SMALL, dropout=0.5)
    assert network(IDS).equal(random_network(**SMALL)(IDS))
    assert not network.train()(IDS).equal(network(IDS))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_compute_dtype_leaves_weights_and_logits_in_fp32(dtype):
    network = random_network(**SMALL)
    exact = network(IDS)
    logits = network.compute_with(dtype)(IDS)
    assert logits.dtype == network.wte.weight.dtype == torch.float32
    assert 0 < (logits - exact).abs().max() < 0.2
    assert network.generate(IDS[:, :4], 20).shape == (2, 24)


@pytest.mark.parametrize("attention", ["math", "flash"])
def test_the_chosen_attention_is_the_one_that_runs(attention):
    network = random_network(**SMALL)
    exact = network(IDS)
    with torch.profiler.profile(acc_events=True) as profile:
        logits = network.compute_with(attention=attention)(IDS)
    assert {kind for kind in ("math", "flash") for event in profile.events() if kind in event.name} == {attention}
    torch.testing.assert_close(logits, exact, atol=1e-4, rtol=0)


@pytest.mark.parametrize("choice", [{"attention": "cudnn"}, {"attention": "fast"}, {"dtype": torch.int8}])
def test_an_impossible_choice_is_named(choice):
    with pytest.raises(UserError, match=str(*choice.values())):
        random_network(**SMALL).compute_with(**choice)(IDS)


def test_a_network_whose_layers_share_weights_can_be_saved(tmp_path):
    network = model.build(vocab_size=20, context=8, width=16, layers=2, heads=2).eval()
    network.h[1] = network.h[0]
    model.save(network, tmp_path)
    ids = torch.arange(8)[None]
    torch.testing.assert_close(model.load(tmp_path)(ids), network(ids))
