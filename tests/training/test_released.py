"""What earlier versions wrote still opens and resumes. The expected values are those versions' own.

Each fixture is a run stopped after step 3 of 6. Never write one again: add another for a new format.
"""

import shutil

import pytest
import torch

import model
from model.training.folder import STATE
from tests.training.runs import FIXTURES, TEXT, record_in, run

FILES = [FIXTURES / "counting.jsonl", TEXT]
TOKENS = {
    "bpe": ("one two <pad>né e<|endoftext|>", [221, 272, 257, 273, 280, 281, 0], " one two<pad>né e<|endoftext|>"),
    "characters": ("one two<|endoftext|>", [8, 7, 2, 1, 11, 14, 8, 16], "one two<|endoftext|>"),
}
LOGITS = {"bpe": [0.92201, -0.78563, -0.89270], "characters": [-0.46301, 0.05671, 0.16992]}
LOSSES = {"bpe": [4.41516, 4.10671, 4.01155], "characters": [2.73232, 2.67241, 2.63425]}


def assert_same_tokens(tokenizer, kind):
    text, ids, decoded = TOKENS[kind]
    assert (tokenizer.encode(text), tokenizer.decode(ids), tokenizer.eos_id) == (ids, decoded, ids[-1])
    assert (tokenizer.chat_template is not None) == (kind == "bpe")


@pytest.mark.parametrize("kind", TOKENS)
def test_a_model_folder_opens(kind):
    folder = FIXTURES / f"format-1-{kind}"
    assert_same_tokens(model.load_tokenizer(folder), kind)
    logits = model.load(folder)(torch.tensor([TOKENS[kind][1]]))
    assert logits[0, -1, :3].tolist() == pytest.approx(LOGITS[kind], abs=1e-4)


@pytest.mark.parametrize("kind", TOKENS)
def test_a_run_resumes(kind, tmp_path):
    folder = shutil.copytree(FIXTURES / f"format-1-{kind}", tmp_path / "run")
    assert run(folder, FILES, resume=True).losses[3:] == pytest.approx(LOSSES[kind], abs=1e-4)
    assert_same_tokens(model.Tokenizer(record_in(folder).vocabulary), kind)
    assert_same_tokens(model.load_tokenizer(folder), kind)


@pytest.mark.parametrize("name", ["counting.txt", "counting.csv", "counting.json"])
def test_a_state_alone_resumes_on_a_file_that_it_read_as_plain_text(name, tmp_path):
    (out := tmp_path / "out").mkdir()
    shutil.copy(FIXTURES / "format-1.state", out / STATE)
    shutil.copy(TEXT, tmp_path / name)
    for _ in range(2):  # the second time from the state of today's format that the first wrote
        losses = run(out, [tmp_path / name], resume=True).losses
        assert losses[3:] == pytest.approx([2.53706, 2.51314, 2.55772], abs=1e-4)


def test_a_run_of_format_2_that_read_examples_as_text_goes_on_doing_so(tmp_path):
    shutil.copy(FIXTURES / "format-2.state", tmp_path / STATE)
    record = run(tmp_path, [FIXTURES / "instructions.jsonl"], resume=True)
    assert record.losses[3:] == pytest.approx([2.63899, 2.67552, 2.56489], abs=1e-4)
    assert record.vocabulary.chat_template is None
