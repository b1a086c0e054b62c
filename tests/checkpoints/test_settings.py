"""What lies beside the weights: end ids, sampling defaults, configs, and the folders of a Trainer's run."""

import json
import shutil

import pytest
import tokenizers
import torch
from transformers import AutoTokenizer, GenerationConfig

import model
from app.commands.export import export
from app.settings import ExportSettings
from model import Tokenizer, UserError
from model.checkpoints import Checkpoint, open_checkpoint, save_folder
from model.tokenizers.vocabulary import Vocabulary
from tests.checkpoints import tokenizer_kinds
from tests.checkpoints.samples import assert_reproduces, copy_of, edit_json, path_of
from tests.steps import random_network
from tests.vocabularies import characters_of


def save_tiny(folder, rows, **config):
    """Weights and a config, with no tokenizer."""
    save_folder(random_network(vocab_size=rows, context=16, width=4, layers=1, heads=1), None, folder)
    edit_json(folder / "config.json", **config)
    return folder


def write_generation_config(folder, **values):
    (folder / "generation_config.json").write_text(json.dumps(values))


@pytest.mark.parametrize(
    ("in_config", "in_generation_config", "end_ids"),
    [
        (None, None, (50256,)),
        (198, None, (50256, 198)),
        (50256, [13.0, 50256, 0], (50256, 13, 0)),
        (-1, 10**6, (50256,)),
    ],
)
def test_every_stated_end_id_ends_a_text(in_config, in_generation_config, end_ids, tmp_path):
    write_generation_config(save_tiny(tmp_path, 50257, eos_token_id=in_config), eos_token_id=in_generation_config)
    assert open_checkpoint(tmp_path).end_ids == end_ids


def test_transformers_default_end_id_is_ignored_where_it_is_an_ordinary_token(tmp_path):
    letters = Tokenizer(Vocabulary.of_characters(map(chr, range(0x10000, 0x10000 + 50300))))
    assert open_checkpoint(save_tiny(tmp_path, 50300, eos_token_id=50256), tokenizer=letters).end_ids == ()


def test_a_model_without_a_tokenizer_has_end_ids_too(tmp_path):
    assert open_checkpoint(save_tiny(tmp_path, 30, eos_token_id=7)).end_ids == (7,)


@pytest.mark.parametrize(
    ("stated", "defaults"),
    [
        ({"do_sample": True, "top_k": 5, "top_p": None, "max_length": 50}, {"top_k": 5}),
        ({"repetition_penalty": 1.5, "max_new_tokens": 9}, {"repetition_penalty": 1.5, "max_tokens": 9}),
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
    ],
)
def test_sampling_defaults_are_the_stated_values(stated, defaults, tmp_path):
    write_generation_config(save_tiny(tmp_path, 30), **stated)
    assert open_checkpoint(tmp_path).sampling_defaults == defaults


def test_settings_that_cannot_be_applied_are_named(tmp_path, log):
    write_generation_config(save_tiny(tmp_path, 30), suppress_tokens=[3], num_beams=1)
    open_checkpoint(tmp_path)
    assert "sets suppress_tokens, which is not applied" in log.text
    write_generation_config(tmp_path, temperature="0.7")
    with pytest.raises(UserError, match=r"temperature as '0\.7'"):
        open_checkpoint(tmp_path)


def test_an_export_keeps_the_end_ids_and_defaults(tmp_path):
    write_generation_config(save_tiny(tmp_path / "in", 50257, eos_token_id=198), do_sample=True, top_k=5)
    export(ExportSettings(model=str(tmp_path / "in"), out=tmp_path / "out"))
    again = open_checkpoint(tmp_path / "out")
    assert (again.end_ids, again.sampling_defaults) == ((50256, 198), {"top_k": 5})
    theirs = GenerationConfig.from_pretrained(tmp_path / "out")
    assert (theirs.eos_token_id, theirs.top_k) == ([50256, 198], 5)


def test_a_renamed_weights_file_is_read_with_the_config_beside_it(tmp_path):
    folder = copy_of("hf-untied-relu", tmp_path)
    assert_reproduces("hf-untied-relu", model.load((folder / "model.safetensors").rename(folder / "best.safetensors")))


def test_the_config_of_another_model_is_not_applied_to_a_file(tmp_path, log):
    folder = copy_of("hf-untied-relu", tmp_path, n_embd=64)
    write_generation_config(folder, eos_token_id=5, top_k=3)
    checkpoint = open_checkpoint(shutil.copy(path_of("nanogpt"), folder))
    assert_reproduces("nanogpt", checkpoint.network)
    assert (checkpoint.end_ids, checkpoint.sampling_defaults) == ((), {})
    assert "describes another model" in log.text


@pytest.fixture(scope="module")
def trainer_run(tmp_path_factory):
    """The tokenizer, with added tokens, is in the run's folder only. The last checkpoint was cut off."""
    run = tmp_path_factory.mktemp("run")
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.add_special_tokens({"bos_token": "<go>", "sep_token": "<reply>"})
    tokenizer.save_pretrained(run)
    for step in (500, 1000):
        folder = save_tiny(run / f"checkpoint-{step}", 50259, eos_token_id=step)
        for name in ("optimizer.pt", "scheduler.pt", "rng_state_0.pth", "training_args.bin"):
            torch.save({}, folder / name)
    (run / "checkpoint-1500").mkdir()
    torch.save({}, run / "training_args.bin")
    return run


@pytest.mark.parametrize(
    ("part", "step"), [("checkpoint-500", 500), ("checkpoint-500/model.safetensors", 500), ("", 1000)]
)
def test_a_trainers_run(trainer_run, part, step):
    checkpoint = open_checkpoint(trainer_run / part)
    assert Tokenizer(checkpoint.vocabulary).encode("<go>The<reply>") == [50257, 464, 50258]
    assert checkpoint.end_ids == (50256, step)


def test_only_a_trainers_checkpoint_looks_in_the_folder_above(trainer_run, log):
    checkpoint = open_checkpoint(shutil.copytree(trainer_run / "checkpoint-500", trainer_run / "other"))
    assert checkpoint.vocab_size == 50257
    assert "its last 2 rows are never drawn" in log.text


def test_a_model_of_about_gpt2s_size_keeps_its_own_tokenizer(tmp_path):
    tokenizer_kinds.wordpiece(tmp_path)
    save_tiny(tmp_path, 50257, tokenizer_class="BertTokenizer")
    assert open_checkpoint(tmp_path).vocabulary.special_tokens["cls_token"] == "[CLS]"
    (tmp_path / "vocab.txt").unlink()
    assert open_checkpoint(tmp_path).vocabulary is None


def test_a_tokenizer_larger_than_the_model_is_fine_until_such_a_token_is_used(tmp_path):
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(tokenizer_kinds.SENTENCES, 300, 1, False, ["<s>", "<pad>", "</s>"])
    trained.save_model(str(tmp_path))
    checkpoint = open_checkpoint(save_tiny(tmp_path, 300, eos_token_id=2))
    theirs = AutoTokenizer.from_pretrained(tmp_path)  # which appends <|endoftext|>
    ours = Tokenizer(checkpoint.vocabulary)
    assert (len(theirs), checkpoint.vocab_size, checkpoint.end_ids, ours.eos_id) == (301, 300, (2,), 2)
    assert ours.encode("The miller") == theirs.encode("The miller")
    with pytest.raises(UserError, match=r"'<\|endoftext\|>' \(id 300\), and the model has only 300 rows"):
        ours.encode("The miller<|endoftext|>")


@pytest.mark.parametrize(
    ("rows", "tokenizer", "vocab_size", "end_ids"),
    [(50304, None, 50257, (50256,)), (9, None, 9, ()), (9, Tokenizer(characters_of("ab", "<end>")), 3, (2,))],
)
def test_a_network_in_memory(rows, tokenizer, vocab_size, end_ids):
    checkpoint = Checkpoint.of_network(random_network(vocab_size=rows, width=4, layers=1, heads=1), tokenizer)
    assert (checkpoint.vocab_size, checkpoint.end_ids) == (vocab_size, end_ids)
