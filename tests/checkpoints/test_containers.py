"""Rarer things around the weights: other tools' wrappers, folders, and files that describe something else."""

import argparse
import collections
import dataclasses
import logging
import shutil
from unittest.mock import patch

import msgspec
import numpy as np
import pytest
import torch
from safetensors.torch import save_model
from torch import nn

import model
from model.checkpoints import export, save_folder
from model.errors import UserError
from tests.checkpoints.samples import assert_reproduces, copy_of, path_of, saved
from tests.checkpoints.test_layouts import prefixed


@dataclasses.dataclass(slots=True)
class SlottedSettings:
    num_heads: int = 4


class AttributeDict(dict):
    pass


def zeroed(state):
    return {name: torch.zeros_like(tensor) for name, tensor in state.items()}


WRAPPINGS = {
    "a dataclass with slots": lambda s: {"weights": s, "cfg": SlottedSettings()},
    "lightning": lambda s: {"state_dict": prefixed("model.gpt.", s), "hyper_parameters": AttributeDict(n_head=4)},
    "deepspeed": lambda s: {"module": s, "n_head": 4},
    "an average within it": lambda s: {"n_head": 4} | prefixed("ema_model.", zeroed(s)) | prefixed("model.", s),
    "settings among the tensors": lambda s: {**s, "n_head": 4},
    "stale flags": lambda s: {"model": s, "model_args": {"n_head": 4}, "config": {"n_head": 12}},
    "numpy and history": lambda s: {
        "model": s,
        "n_head": 4,
        "best": np.float64(1.5),
        "random": np.random.RandomState(0).get_state(),
        "history": collections.defaultdict(list, loss=[torch.tensor(2.0)]),
    },
}


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_wrapped_state_dicts(wrapping, is_zip, tmp_path):
    torch.save(WRAPPINGS[wrapping](saved("split-qkv-bare")), tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    assert_reproduces("split-qkv-bare", model.load(tmp_path / "a.pt"))


def test_a_whole_pickled_module(tmp_path):
    torch.save(model.load(path_of("nanogpt")), tmp_path / "whole.pt")
    assert_reproduces("nanogpt", model.load(tmp_path / "whole.pt"))


def test_save_model_notes_a_tie_in_a_layout_that_is_usually_untied(tmp_path):
    state = saved("split-qkv-bare")
    state["out_head.weight"] = state["tok_emb.weight"]
    holder = nn.Module()
    holder.state_dict = lambda: dict(state)
    save_model(holder, str(tmp_path / "a.safetensors"))
    assert model.load(tmp_path / "a.safetensors", heads=4).config.tied_head


def test_linear_layers_without_biases_beside_norms_with_them(tmp_path):
    state = saved("fused-qkv-bare")
    absent = {name: tensor for name, tensor in state.items() if ".c_" in name and name.endswith(".bias")}
    torch.save(state | zeroed(absent), tmp_path / "zeros.pt")
    torch.save({name: state[name] for name in state.keys() - absent.keys()}, tmp_path / "absent.pt")
    ids = torch.arange(32)[None]
    torch.testing.assert_close(model.load(tmp_path / "absent.pt", 4)(ids), model.load(tmp_path / "zeros.pt", 4)(ids))


def test_build_nanogpt_has_nanogpts_names_and_the_tanh_gelu(tmp_path):
    config = argparse.Namespace(n_head=4, n_embd=32)
    torch.save({"model": saved("nanogpt")["model"], "config": config, "step": 5, "val_loss": 3.0}, tmp_path / "a.pt")
    assert model.load(tmp_path / "a.pt").config.activation == "gelu_tanh"


@pytest.mark.parametrize(
    ("beside", "warned"),
    [({}, True), ({"activation_function": "gelu"}, False), ({"model_args": {"bias": True}}, False)],
)
def test_a_file_that_could_have_either_gelu_says_which_it_gets(beside, warned, tmp_path):
    torch.save({"model": saved("nanogpt")["model"], **beside}, tmp_path / "a.pt")
    with patch.object(logging.getLogger("gpt2"), "warning") as warning:
        assert model.load(tmp_path / "a.pt", 4).config.activation == "gelu_erf"
    assert warning.called == warned


def test_a_flax_train_state(tmp_path):
    params = msgspec.msgpack.decode(path_of("flax-msgpack").read_bytes())
    step = msgspec.msgpack.Ext(3, msgspec.msgpack.encode([[], "int32", b"\7\0\0\0"]))
    state = {"step": step, "params": {"params": params}, "opt_state": {"0": {"mu": {"params": params}}}}
    (tmp_path / "checkpoint_7").write_bytes(msgspec.msgpack.encode(state))
    assert_reproduces("flax-msgpack", model.load(tmp_path / "checkpoint_7"))


def test_a_compressed_npz_under_params(tmp_path):
    np.savez_compressed(tmp_path / "a.npz", step=3, **prefixed("params/", np.load(path_of("flax-npz"))))
    assert_reproduces("flax-npz", model.load(tmp_path / "a.npz"))


def test_a_folder_with_one_checkpoint_and_its_own_config(tmp_path):
    shutil.copy(path_of("split-qkv-bare"), tmp_path)
    (tmp_path / "optimizer.pt").touch()
    (tmp_path / "config.json").write_bytes(b'\xef\xbb\xbf{\r\n"emb_dim": 32,\r\n"n_heads": 4}\r\n')
    assert_reproduces("split-qkv-bare", model.load(tmp_path))


def test_the_weights_file_of_a_hugging_face_folder():
    assert_reproduces("hf-untied-relu", model.load(path_of("hf-untied-relu") / "model.safetensors"))


def assert_refused(path, *words, heads=None):
    with pytest.raises(UserError) as caught:
        model.load(path, heads)
    message = str(caught.value)
    assert "\n" not in message
    for word in words:
        assert word in message


def test_a_head_outside_the_models_prefix_is_not_overlooked(tmp_path):
    state = {f"backbone.{name}": tensor for name, tensor in saved("nanogpt")["model"].items() if "head" not in name}
    torch.save(state | {"head.weight": torch.ones(128, 32)}, tmp_path / "a.pt")
    assert model.load(tmp_path / "a.pt", heads=4).lm_head.weight.eq(1).all()
    torch.save(state | {"head.weight": torch.ones(2, 32)}, tmp_path / "a.pt")
    assert_refused(tmp_path / "a.pt", "'head.weight'", heads=4)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "llama"}, "llama"),
        ({"activation_function": "silu"}, "silu"),
        ({"n_layer": 3}, "h.2."),
        ({"n_layer": 1}, "h.1."),
        ({"n_layer": -1}, "layers"),
        ({"vocab_size": 97}, "wte.weight"),
        ({"n_embd": "32"}, "n_embd"),
        ({"tie_word_embeddings": False}, "lm_head.weight"),
    ],
)
def test_a_config_that_does_not_describe_the_weights(config, cause, tmp_path):
    assert_refused(copy_of("hf-layer-scaled", tmp_path, **config), cause)


def test_other_models_and_places(tmp_path):
    assert_refused(tmp_path, "holds no")
    assert_refused(tmp_path / "absent.pt", "no file, folder or model")
    assert_refused("out/ckpt.pt", "no file, folder or model")
    assert_refused("gpt3", "gpt2-medium")
    torch.save(torch.nn.Linear(2, 2).state_dict(), tmp_path / "linear.pt")
    assert_refused(tmp_path, "not a GPT-2")
    torch.save({"student": saved("split-qkv-bare"), "teacher": saved("split-qkv-bare")}, tmp_path / "two.pt")
    assert_refused(tmp_path / "two.pt", "several models", "teacher")
    assert_refused(tmp_path, "several checkpoints", "linear.pt, two.pt")
    assert_refused(shutil.make_archive(tmp_path / "run", "zip", path_of("hf-untied-relu")), "unpack")


def test_a_failed_save_leaves_the_last_one(tmp_path, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    network = model.load(path_of("nanogpt"))
    save_folder(network, None, tmp_path)
    monkeypatch.setattr(export, "save_file", fill_the_disk)
    with pytest.raises(UserError, match="No space left"):
        save_folder(model.load(path_of("hf-untied-relu")), None, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]
    assert_reproduces("nanogpt", model.load(tmp_path))
