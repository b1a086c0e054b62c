"""LoRA folders, against PEFT's own model with the adapter unmerged."""

import warnings

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import GPT2LMHeadModel

import model
from model import UserError
from model.checkpoints import open_checkpoint
from model.tokenizers import huggingface
from tests.checkpoints.samples import assert_reproduces, copy_of, edit_json, path_of
from tests.vocabularies import characters_of

IDS = torch.arange(32)[None]


def save_adapter(folder, base=None, rows=None, **options):
    """Returns the logits of a trained adapter on a base model whose head is tied."""
    torch.manual_seed(0)
    network = GPT2LMHeadModel.from_pretrained(base or path_of("hf-layer-scaled"))
    if rows:
        network.resize_token_embeddings(rows, mean_resizing=False)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # PEFT's advice on tied and Conv1D layers
        adapted = get_peft_model(network, LoraConfig(r=4, lora_alpha=6, task_type="CAUSAL_LM", **options)).eval()
        with torch.no_grad():
            for parameter in adapted.parameters():
                parameter += parameter.requires_grad * 0.1 * torch.randn_like(parameter)
        adapted.save_pretrained(folder)
    return adapted(IDS).logits


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": "all-linear", "use_rslora": True, "bias": "all"},
        {"target_modules": ["c_proj"], "rank_pattern": {"mlp.c_proj": 2}, "alpha_pattern": {"h.1.attn.c_proj": 20}},
        {"target_modules": ["c_attn", "c_proj", "wte", "lm_head"], "use_dora": True},
        {"target_modules": ["wpe", "wte"]},
        {"target_modules": ["lm_head"], "lora_bias": True},
        {"modules_to_save": ["lm_head", "ln_f"]},
        {"modules_to_save": ["wte"]},
        {"modules_to_save": ["wte"], "ensure_weight_tying": True},
        {"rows": 100},
        {"rows": 100, "modules_to_save": ["wte", "lm_head"]},
    ],
    ids=str,
)
def test_a_merged_adapter_gives_pefts_logits(options, tmp_path):
    expected = save_adapter(tmp_path, **options)
    torch.testing.assert_close(model.load(tmp_path)(IDS), expected, atol=1e-4, rtol=1e-4)


def test_the_adapters_own_tokenizer_comes_before_its_bases(tmp_path):
    base = copy_of("hf-layer-scaled", tmp_path)
    huggingface.write(characters_of("abc"), base)
    save_adapter(tmp_path / "run" / "checkpoint-5", base)
    assert open_checkpoint(tmp_path / "run").vocab_size == 3
    huggingface.write(characters_of("abcd"), tmp_path / "run")
    assert open_checkpoint(tmp_path / "run").vocab_size == 4


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "PREFIX_TUNING"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"base_model_name_or_path": "/content/gone"}, "set base_model_name_or_path .*/content/gone"),
        ({"base_model_name_or_path": None}, "does not name its base"),
        ({"base_model_name_or_path": str(path_of("hf-inner-gelu-bin"))}, "does not fit h.0.mlp"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_explained(change, cause, tmp_path):
    save_adapter(tmp_path, target_modules=["c_fc"])
    edit_json(tmp_path / "adapter_config.json", **change)
    with pytest.raises(UserError, match=cause):
        model.load(tmp_path)


def test_a_folder_with_a_model_and_an_adapter_opens_the_model_and_says_so(tmp_path, log):
    folder = copy_of("hf-layer-scaled", tmp_path)
    expected = save_adapter(folder)
    assert_reproduces("hf-layer-scaled", model.load(folder))
    assert "adapter is taken to be merged" in log.text
    torch.testing.assert_close(model.load(folder / "adapter_model.safetensors")(IDS), expected, atol=1e-4, rtol=1e-4)
