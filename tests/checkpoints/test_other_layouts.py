"""Layouts and heads that are made here by renaming transformers' tensors, and formats that are only named."""

import re

import msgspec
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import GPT2Config, GPT2LMHeadModel

import model
from model import UserError
from tests.checkpoints.samples import assert_reproduces, copy_of, path_of
from tests.steps import random_network

IDS = torch.arange(20)[None]


def tiny(kind=GPT2LMHeadModel, **changes):
    torch.manual_seed(0)
    shape = {"vocab_size": 65, "n_positions": 32, "n_embd": 24, "n_layer": 2, "n_head": 12}
    return kind(GPT2Config(**shape, initializer_range=0.5, bos_token_id=0, eos_token_id=0, **changes)).eval()


def assert_logits(path, expected, heads=None):
    torch.testing.assert_close(model.load(path, heads)(IDS), expected, atol=1e-3, rtol=1e-3)


def blocks_of(network, names):
    """The blocks' tensors under other names, with matrices stored (out, in)."""
    tensors = network.transformer.ln_f.state_dict(prefix="ln_f.")
    for number, block in enumerate(network.transformer.h):
        for ours, theirs in ({"ln_1": "ln1", "ln_2": "ln2"} | names).items():
            for name, tensor in block.get_submodule(ours).state_dict().items():
                tensors[f"blocks.{number}.{theirs}.{name}"] = tensor.t()
    return tensors


def test_the_first_mingpt(tmp_path):
    network = tiny(activation_function="gelu", tie_word_embeddings=False)
    body = network.transformer
    tensors = blocks_of(network, {"attn.c_proj": "attn.proj", "mlp.c_fc": "mlp.0", "mlp.c_proj": "mlp.2"})
    tensors |= {
        "tok_emb.weight": body.wte.weight,
        "pos_emb": body.wpe.weight[None],
        "head.weight": network.lm_head.weight,
    }
    for number, block in enumerate(body.h):
        tensors[f"blocks.{number}.attn.mask"] = torch.ones(1, 1, 32, 32).tril()
        for index, name in enumerate(("query", "key", "value")):
            tensors[f"blocks.{number}.attn.{name}.weight"] = block.attn.c_attn.weight.T.chunk(3)[index]
            tensors[f"blocks.{number}.attn.{name}.bias"] = block.attn.c_attn.bias.chunk(3)[index]
    torch.save(tensors, tmp_path / "model.pt")
    assert_logits(tmp_path / "model.pt", network(IDS).logits, heads=12)


@pytest.mark.parametrize("by_model_width", [None, False, True])
def test_the_video_lecture(by_model_width, tmp_path, log):
    """Twelve heads, so that "heads.10" has to come after "heads.9"."""
    network = tiny(activation_function="relu", tie_word_embeddings=False)
    body = network.transformer
    bias = torch.randn(65)
    tensors = blocks_of(network, {"attn.c_proj": "sa.proj", "mlp.c_fc": "ffwd.net.0", "mlp.c_proj": "ffwd.net.2"})
    tensors |= {"token_embedding_table.weight": body.wte.weight, "position_embedding_table.weight": body.wpe.weight}
    tensors |= {"lm_head.weight": network.lm_head.weight, "lm_head.bias": bias}
    for number, block in enumerate(body.h):
        if by_model_width:
            block.attn.scaling = 24**-0.5
        for name, weight in zip(("query", "key", "value"), block.attn.c_attn.weight.T.chunk(3), strict=True):
            for head, part in enumerate(weight.chunk(12)):
                tensors[f"blocks.{number}.sa.heads.{head}.{name}.weight"] = part
                tensors[f"blocks.{number}.sa.heads.{head}.tril"] = torch.ones(32, 32).tril()
    torch.save(dict(sorted(tensors.items())), tmp_path / "model.pt")
    if by_model_width is not None:
        (tmp_path / "config.json").write_bytes(msgspec.json.encode({"scale_attn_by_model_width": by_model_width}))
    assert_logits(tmp_path / "model.pt", network(IDS).logits + bias)
    assert ("how attention is scaled" in log.text) == (by_model_width is None)


@pytest.mark.parametrize("changes", [{"tied_head": False}, {"bias": False}])
def test_a_bias_on_the_head_is_exported_in_a_form_that_transformers_computes(changes, tmp_path):
    network = random_network(vocab_size=65, width=24, layers=1, heads=2, head_bias=True, **changes)
    model.save(network, tmp_path)
    assert_logits(tmp_path, network(IDS))
    torch.testing.assert_close(GPT2LMHeadModel.from_pretrained(tmp_path)(IDS).logits, network(IDS), atol=1e-5, rtol=0)


def test_openais_tensorflow_variables_as_npz(tmp_path):
    network = tiny()
    arrays = {"beta1_power": np.float32(0.9)}
    for name, tensor in network.transformer.state_dict().items():
        name = re.sub(r"(ln_.)\.weight", r"\1.g", re.sub(r"(w.e)\.weight", r"\1", name)).replace("h.", "h")
        name = "model/" + name.replace(".weight", ".w").replace(".bias", ".b").replace(".", "/")
        arrays[name] = arrays[f"{name}/Adam_1"] = tensor[None].numpy() if name.endswith("/w") else tensor.numpy()
    np.savez(tmp_path / "model.npz", **arrays)
    (tmp_path / "hparams.json").write_text('{"n_vocab": 65, "n_ctx": 32, "n_embd": 24, "n_head": 12, "n_layer": 2}')
    assert_logits(tmp_path, network(IDS).logits)


@pytest.mark.parametrize(
    ("kind", "head"),
    [
        ("GPT2DoubleHeadsModel", "multiple_choice_head"),
        ("GPT2ForSequenceClassification", "score"),
        ("GPT2ForTokenClassification", "classifier"),
        ("GPT2ForQuestionAnswering", "qa_outputs"),
    ],
)
def test_a_head_that_generation_does_not_use_is_left_out(kind, head, tmp_path, log):
    tiny(getattr(transformers, kind)).save_pretrained(tmp_path)
    assert_logits(tmp_path, GPT2LMHeadModel.from_pretrained(tmp_path)(IDS).logits)
    assert f"left out: {head}." in log.text


@pytest.mark.parametrize("prefix", ["", "pretrained_model."])
def test_a_value_head(prefix, tmp_path):
    folder = copy_of("hf-untied-relu", tmp_path)
    tensors = {prefix + name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(tensors | {"v_head.summary.weight": torch.ones(1, 32)}, folder / "model.safetensors")
    assert_reproduces("hf-untied-relu", model.load(folder))


@pytest.mark.parametrize("name", ["lm_head.decoder", "head", "output"])
def test_other_names_of_the_output_matrix(name, tmp_path):
    folder = copy_of("hf-untied-relu", tmp_path, tie_word_embeddings=True)  # the oldest configs do not say
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    tensors[f"{name}.weight"] = tensors.pop("lm_head.weight")
    save_file(tensors, folder / "model.safetensors")
    assert_reproduces("hf-untied-relu", model.load(folder))


def test_unknown_names_beside_known_embeddings_are_not_called_damage(tmp_path):
    state = torch.load(path_of("split-qkv-bare"))
    torch.save({name.replace("ff.layers", "ffn"): tensor for name, tensor in state.items()}, tmp_path / "a.pt")
    with pytest.raises(UserError, match="layout is not a known one"):
        model.load(tmp_path / "a.pt", heads=4)


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("model-1000.index", bytes(64), "TensorFlow checkpoint.*load_checkpoint"),
        ("model.ckpt.data-00000-of-00001", bytes(64), "TensorFlow checkpoint"),
        ("tf_model.h5", b"\x89HDF\r\n\x1a\n", "Keras.*from_tf"),
        ("gpt2.Q8_0.gguf", b"GGUF\3\0\0\0", "GGUF.*gguf_file"),
        ("model.onnx", b"\x08\x07\x12\x07pytorch", "ONNX"),
    ],
)
def test_a_format_that_is_not_read_is_named(name, data, words, tmp_path):
    (tmp_path / name).write_bytes(data)
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(UserError, match=words):
            model.load(path)
