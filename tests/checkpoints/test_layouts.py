"""Every layout, in the ways that people save it."""

import argparse
import dataclasses
import shutil

import msgspec
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import GPT2Config, GPT2LMHeadModel

import model
from model.checkpoints import open_checkpoint, save_folder
from model.checkpoints.assemble import skeleton
from model.errors import UserError
from model.networks.config import Config
from model.networks.gpt2 import GPT
from tests.checkpoints.samples import HEADS, NAMES, assert_reproduces, path_of


@dataclasses.dataclass
class TheirConfig:
    n_head: int = 4
    dropout: object = dataclasses.field(default_factory=lambda: torch.nn.Dropout(0.1))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.fixture
def state():
    return torch.load(path_of("fused-qkv-bare"))


@pytest.fixture
def file(tmp_path):
    return tmp_path / "saved"


@pytest.mark.parametrize("name", NAMES)
def test_a_layout_reproduces_its_own_codes_logits_under_any_file_name(name, file):
    source = path_of(name)
    network = model.load(source if source.is_dir() else shutil.copy(source, file), heads=HEADS.get(name))
    assert not network.training
    assert_reproduces(name, network)


@pytest.mark.parametrize("name", NAMES)
def test_an_export_opens_whole_here_and_in_transformers(name, file):
    network = model.load(path_of(name), heads=HEADS.get(name))
    save_folder(network, None, file)
    assert model.load(file).config == network.config
    assert_reproduces(name, model.load(file))
    if name != "bigram":
        assert_reproduces(name, lambda ids: GPT2LMHeadModel.from_pretrained(file).eval()(ids).logits)


WRAPPINGS = {
    "model key": lambda state: {"model": state, "epoch": 3, "loss": np.float32(1.5), "history": np.arange(3.0)},
    "lightning": lambda state: {"state_dict": prefixed("model.", state), "hyper_parameters": {"n_head": 4}},
    "compiled and parallel": lambda state: prefixed("module._orig_mod.", state),
    "with an average": lambda state: {"net": state, "ema": {name: 0 * tensor for name, tensor in state.items()}},
    "with optimizer": lambda state: {"weights": state, "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}}},
    "namespace": lambda state: {"model_state_dict": state, "args": argparse.Namespace(n_head=4)},
    "dataclass with a dropout": lambda state: {"model_state_dict": state, "config": TheirConfig()},
    "dict with a dropout": lambda state: {"model": state, "config": {"n_heads": 4, "dropout": torch.nn.Dropout()}},
    "float64": lambda state: {name: tensor.double() for name, tensor in state.items()},
}


@pytest.mark.parametrize(("wrapping", "zipped"), [*((name, True) for name in WRAPPINGS), ("namespace", False)])
def test_wrappers_and_prefixes_are_seen_through(wrapping, zipped, state, file):
    torch.save(WRAPPINGS[wrapping](state), file, _use_new_zipfile_serialization=zipped)
    records_heads = wrapping in ("lightning", "namespace", "dataclass with a dropout", "dict with a dropout")
    assert_reproduces("fused-qkv-bare", model.load(file, heads=None if records_heads else 4))


def test_a_module_pickled_in_the_format_before_torch_1_6_is_refused(state, file):
    """That format stores a module's class as source code, which `weights_only` does not read."""
    torch.save({"model": state, "config": TheirConfig()}, file, _use_new_zipfile_serialization=False)
    with pytest.raises(UserError, match="without running code"):
        model.load(file)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("save", [torch.save, save_file])
def test_half_precision_is_widened_exactly(dtype, save, state, file):
    save({name: tensor.to(dtype) for name, tensor in state.items()}, file)
    weight = model.load(file, heads=4).h[1].mlp.c_fc.weight
    assert torch.equal(weight, state["transformer.h.1.mlp.c_fc.weight"].to(dtype).float())


@pytest.mark.parametrize("dropped", ["lm_head.weight", "transformer.wte.weight"])
def test_either_twin_of_a_tied_head_may_be_left_out(dropped, file):
    state = torch.load(path_of("nanogpt"))["model"]
    del state[f"_orig_mod.{dropped}"]
    save_file(state, file)
    assert_reproduces("nanogpt", model.load(file, heads=4))


def test_flax_parameters_may_be_wrapped(file):
    file.write_bytes(msgspec.msgpack.encode({"step": 9, "params": msgspec.Raw(path_of("flax-msgpack").read_bytes())}))
    assert_reproduces("flax-msgpack", model.load(file))


def test_a_sharded_folder_and_a_config_saved_on_windows(file):
    GPT2LMHeadModel.from_pretrained(path_of("hf-untied-relu")).save_pretrained(file, max_shard_size="40KB")
    config = file / "config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b"\n", b"\r\n"))
    assert len(list(file.glob("*.safetensors"))) > 1
    assert_reproduces("hf-untied-relu", model.load(file))


def test_a_loaded_network_can_be_saved_over_its_own_file(state, file):
    torch.save(state, file)
    network = model.load(file, heads=4)
    file.write_bytes(bytes(file.stat().st_size))
    assert_reproduces("fused-qkv-bare", network)


def test_a_pickle_is_never_executed(state, file, tmp_path):
    torch.save({"model": state, "extra": Trap(tmp_path / "sprung")}, file)
    assert_reproduces("fused-qkv-bare", model.load(file, heads=4))
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("heads", "name", "message"),
    [
        (None, "split-qkv-bare", r"`heads` \(4 is usual for its width of 32"),
        (5, "split-qkv-bare", "cannot be split into 5 heads"),
        (2, "nanogpt", "records 4 attention heads"),
    ],
)
def test_the_head_count_is_never_guessed(heads, name, message):
    with pytest.raises(UserError, match=message):
        model.load(path_of(name), heads=heads)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("transformer.h.1.mlp.c_proj.weight", None, "lacks"),
        ("transformer.h.1.ln_2.bias", None, "lacks"),
        ("transformer.h.0.attn.rotary.freqs", torch.ones(4), "no place"),
        ("transformer.h.1.attn.c_attn.weight", torch.ones(96, 31), "shape"),
        ("transformer.ln_f.weight", torch.full((32,), torch.nan), "NaN"),
        ("transformer.ln_f.weight", torch.tensor([1.0] * 31 + [torch.nan]), "NaN"),
        ("transformer.ln_f.weight", torch.tensor([1.0] * 31 + [-torch.inf]), "infinity"),
    ],
)
def test_every_tensor_is_accounted_for(name, tensor, cause, state, file):
    torch.save({key: value for key, value in (state | {name: tensor}).items() if value is not None}, file)
    with pytest.raises(UserError, match=cause) as raised:
        model.load(file, heads=4)
    assert name.removeprefix("transformer.") in str(raised.value)


def test_weights_whose_sum_overflows_are_still_finite(state, file):
    huge = torch.full((32,), 3e38)
    torch.save(state | {"transformer.ln_f.bias": huge}, file)
    assert torch.equal(model.load(file, heads=4).ln_f.bias, huge)


@pytest.mark.parametrize("source", ["nanogpt", "flax-msgpack", "flax-npz", "llmc-float32", "hf-untied-relu"])
@pytest.mark.parametrize("kept", [0.01, 0.9])
def test_a_truncated_file_is_called_that(source, kept, file):
    path = path_of(source)
    data = (path / "model.safetensors" if path.is_dir() else path).read_bytes()
    file.write_bytes(data[: int(kept * len(data))])
    with pytest.raises(UserError, match="truncated"):
        model.load(file)


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "empty"), (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"), (b"<html>", "not a checkpoint")],
)
def test_a_file_that_is_no_checkpoint_is_named(data, cause, file):
    file.write_bytes(data)
    with pytest.raises(UserError, match=cause):
        model.load(file)


def test_other_architectures_are_refused(file, tmp_path):
    torch.save(torch.nn.LSTM(4, 4).state_dict(), file)
    with pytest.raises(UserError, match="weight_ih_l0"):
        model.load(file)
    folder = shutil.copytree(path_of("hf-untied-relu"), tmp_path / "folder", copy_function=shutil.copyfile)
    config = (folder / "config.json").read_text()
    for old, new in (('"gpt2"', '"llama"'), ('"relu"', '"silu"')):
        (folder / "config.json").write_text(config.replace(old, new))
        with pytest.raises(UserError, match=new.strip('"')):
            model.load(folder)


def test_the_real_gpt2_matches_transformers(reference):
    ids = torch.randint(50257, (2, 48), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        ours = model.load("gpt2")(ids).log_softmax(-1)
    torch.testing.assert_close(ours, reference(ids).logits.log_softmax(-1), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("size", "count"),
    [("distilgpt2", 81_912_576), ("gpt2-medium", 354_823_168), ("gpt2-large", 774_030_080), ("gpt2-xl", 1_557_611_200)],
)
def test_every_size_has_the_published_parameters_and_loads_in_its_width(size, count, file):
    config = Config.of_size(size)
    assert sum(parameter.numel() for parameter in skeleton(GPT, config).parameters()) == count
    thin = GPT2Config(n_embd=config.width, n_head=config.heads, n_layer=1, vocab_size=9, bos_token_id=0, eos_token_id=0)
    theirs = GPT2LMHeadModel(thin).eval()
    theirs.save_pretrained(file)
    ids = torch.arange(9)[None]
    torch.testing.assert_close(model.load(file)(ids), theirs(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("rows", "usable", "has_tokenizer"), [(50304, 50257, True), (30000, 30000, False)])
def test_gpt2s_tokenizer_is_used_where_it_fits_and_padding_is_left_out(rows, usable, has_tokenizer, file):
    state = load_file(path_of("hf-layer-scaled") / "model.safetensors") | {
        "transformer.wte.weight": torch.ones(rows, 32)
    }
    torch.save(state, file)
    checkpoint = open_checkpoint(file, heads=4)
    assert (checkpoint.vocab_size, checkpoint.vocabulary is not None, checkpoint.name) == (
        usable,
        has_tokenizer,
        "saved",
    )
