"""Vocabularies that are unlike GPT-2's own, and where a checkpoint's comes from."""

import json
import pickle
import random
import shutil

import pytest
import tokenizers
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, GPT2Tokenizer

from model.checkpoints import open_checkpoint
from model.errors import UserError
from model.tokenizers import huggingface
from model.tokenizers.tokenizer import Tokenizer, read_vocabulary
from tests.checkpoints.samples import path_of, saved
from tests.vocabularies import characters_of

FRAGMENTS = [
    "<|endoftext|>",
    "<|",
    "<pad>",
    "<mask>",
    "ab",
    "abc d",
    " ",
    "  ",
    "\n",
    "\r\n",
    "\x1c",
    "\xa0",
    "'s",
    "'",
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=6) | st.text("abcd 19", max_size=9)).map("".join)


@pytest.fixture
def small(tmp_path):
    """vocab.json and merges.txt of a BPE whose special token comes first, as `tokenizers` trains it."""
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(["abc dab cab 191 a's  \n\n bad"] * 2, 280, special_tokens=["<|endoftext|>"])
    trained.save_model(str(tmp_path))
    return tmp_path


def assert_same_ids(ours, theirs):
    @given(TEXTS)
    def check(text):
        assert ours.encode(text) == theirs.encode(text)

    check()


def test_cutting_at_long_gaps_changes_no_token():
    ours = Tokenizer(read_vocabulary("gpt2"))
    theirs = AutoTokenizer.from_pretrained("openai-community/gpt2")
    for text in (
        "x" + "\n" * 3000 + "y" + "\n" * 3001,
        "\n " * 2000 + "'s" + "\xa0" * 1500 + "\x1c",
        "\n" * 2000 + "<|endoftext|>",
    ):
        assert ours.encode(text) == theirs.encode(text)


@pytest.mark.parametrize("add_prefix_space", [False, True])
def test_added_tokens(add_prefix_space, small):
    theirs = GPT2Tokenizer.from_pretrained(small, add_prefix_space=add_prefix_space)
    mask = tokenizers.AddedToken("<mask>", lstrip=True, rstrip=True)
    theirs.add_special_tokens({"pad_token": "<pad>", "mask_token": mask})
    theirs.add_tokens(["abc d", "d<", "ab"])
    theirs.chat_template = "{{ messages }}"
    theirs.save_pretrained(small / "saved")
    vocabulary = read_vocabulary(small / "saved")
    ours = Tokenizer(vocabulary)
    assert (ours.size, ours.special_ids) == (len(theirs), set(theirs.all_special_ids))
    assert ours.chat_template == "{{ messages }}"
    assert ours.decode(ours.encode("<pad>abc d")) == "<pad>abc d"
    assert_same_ids(ours, theirs)
    huggingface.write(vocabulary, small / "exported")
    assert read_vocabulary(small / "exported") == vocabulary
    assert_same_ids(ours, AutoTokenizer.from_pretrained(small / "exported"))


def test_the_files_of_older_releases_saved_on_windows(small):
    size = len(json.loads((small / "vocab.json").read_text()))
    (small / "added_tokens.json").write_text(json.dumps({"<pad>": size, "abc d": size + 1}))
    (small / "special_tokens_map.json").write_text(json.dumps({"pad_token": "<pad>"}))
    theirs = GPT2Tokenizer.from_pretrained(small)
    for path in small.iterdir():
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_same_ids(Tokenizer(read_vocabulary(small)), theirs)


def test_a_character_that_a_bpe_lacks_is_refused_and_not_dropped(tmp_path):
    tokenizers.ByteLevelBPETokenizer({"a": 0, "b": 1, "ab": 2}, [("a", "b")]).save(str(tmp_path / "mine.json"))
    ours = Tokenizer(read_vocabulary(tmp_path / "mine.json"))
    assert ours.encode("aab") == [0, 2]
    with pytest.raises(UserError, match="'c'"):
        ours.encode("abc")


def test_openais_names_for_the_pair_of_files(small):
    expected = read_vocabulary(small)
    (small / "vocab.json").rename(small / "encoder.json")
    merges = (small / "merges.txt").rename(small / "vocab.bpe")
    merges.write_text(merges.read_text().replace("\n", " \n") + "\n\n")  # as an editor may leave it
    assert read_vocabulary(small) == expected


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("meta.pkl", pickle.dumps(random.Random(0)), "refers to random.Random"),
        ("vocab.json", b'{"a": 0, "the": 1}', "merges.txt"),
        ("vocab.json", b'{"a": 0, "b": 2}', "numbered from 0"),
        ("chars.txt", b"a\nb\nc\n", "a character a line"),
        ("vocab.txt", b"C\nCl\nBr\n", "a token a line"),
        ("spiece.model", b"not one", "cannot be read"),
        ("CHARS.JSON", b'["a", "a"]', "distinct characters"),
        ("merges.txt", b"", "no merges"),
        ("my-merges.txt", b"#version: 0.2\na b\n", "holds BPE merges"),
        ("chars.txt", b"caf\xe9", "UTF-8"),
    ],
)
def test_files_that_are_no_vocabulary(name, contents, cause, tmp_path):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(UserError, match=cause):
        read_vocabulary(tmp_path / name)


def test_a_vocabulary_in_or_beside_the_file(small):
    path = shutil.copy(path_of("nanogpt"), small)
    assert open_checkpoint(path).vocabulary is None  # the BPE beside it is too large to be its own
    assert open_checkpoint(path, tokenizer=str(small)).vocab_size == 128
    huggingface.write(characters_of("xyz"), small)
    assert open_checkpoint(path).vocabulary == characters_of("xyz")
    torch.save(saved("nanogpt") | {"stoi": {"b": 1, "/": 0}}, path)
    assert open_checkpoint(path).vocabulary.pieces == [b"/", b"b"]
