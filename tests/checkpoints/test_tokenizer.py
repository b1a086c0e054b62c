"""The tokenizer against transformers', from each kind of file."""

import json
import pickle
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoTokenizer

from model.checkpoints import open_checkpoint, save_folder
from model.errors import UserError
from model.tokenizers.tokenizer import Tokenizer, Vocabulary, read_vocabulary
from tests.steps import random_network

AWKWARD = [" ", "  ", "\n", "\r\n", "\t", "\x1c", "\xa0", "'s", "'LL", "the", "é", "東京", "🌍", "12", "<|endoftext|>"]
texts = st.lists(
    st.sampled_from([*AWKWARD, "[PAD]", "<sep>", " zork"]) | st.text(st.characters(max_codepoint=0x4FF))
).map("".join)


@pytest.fixture(scope="module")
def gpt2():
    return Tokenizer(read_vocabulary("gpt2"))


@pytest.fixture(scope="module", params=["gpt2", "added tokens", "prefix space", "own merges", "exported"])
def pair(request, tmp_path_factory):
    """Ours and transformers', from the same files."""
    folder = tmp_path_factory.mktemp("tokenizer")
    theirs = AutoTokenizer.from_pretrained("openai-community/gpt2", add_prefix_space=request.param == "prefix space")
    if request.param in ("added tokens", "exported"):
        theirs.add_special_tokens({"pad_token": "[PAD]", "sep_token": "<sep>"})
        theirs.add_tokens([" zork"])
    if request.param == "own merges":  # as a Windows editor leaves them
        trained = ByteLevelBPETokenizer()
        trained.train_from_iterator([" ".join(AWKWARD) * 3, __doc__ * 3], 330, special_tokens=["<|endoftext|>"])
        vocab, merges = trained.save_model(str(folder))
        theirs = type(theirs).from_pretrained(folder)
        for path in (folder / vocab, folder / merges):
            path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    else:
        theirs.save_pretrained(folder)
    ours = Tokenizer(vocabulary := read_vocabulary(folder))
    if request.param == "exported":
        save_folder(random_network(vocab_size=ours.size, width=4, layers=1, heads=1), vocabulary, folder / "out")
        assert open_checkpoint(folder / "out").vocabulary == vocabulary
        theirs = AutoTokenizer.from_pretrained(folder / "out")
    return ours, theirs


@settings(max_examples=150)
@given(texts)
def test_ids_and_text_are_those_of_transformers(pair, text):
    ours, theirs = pair
    ids = ours.encode(text)
    assert ids == theirs.encode(text)
    assert ours.decode(ids) == theirs.decode(ids, clean_up_tokenization_spaces=False)
    assert (ours.size, ours.eos_id) == (len(theirs), theirs.eos_token_id)


def test_very_long_runs_are_encoded(gpt2):
    assert gpt2.encode(" " * 1_000_000 + "x") == [220] * 999_999 + [2124]
    assert gpt2.encode("a" * 100_000) == [24794] * 25_000


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("meta.pkl", pickle.dumps({"vocab_size": 4, "itos": dict(enumerate("\n aé")), "stoi": {}})),
        ("stoi.json", json.dumps({"a": 2, "\n": 0, "é": 3, " ": 1}).encode()),
        ("chars.json", json.dumps(list("\n aé")).encode()),
        ("input.txt", b"\xef\xbb\xbf" + "a é\r\naa é\r\n".encode()),
    ],
)
def test_character_vocabularies(name, data, tmp_path):
    (tmp_path / name).write_bytes(data)
    tokenizer = Tokenizer(read_vocabulary(tmp_path / name))
    assert tokenizer.encode("é a\n") == [3, 1, 2, 0]
    with pytest.raises(UserError, match="lacks the character 'b'"):
        tokenizer.encode("ab")


def test_a_character_vocabulary_is_exported_for_transformers(tmp_path):
    vocabulary = Vocabulary.of_text("a é\n", "<|endoftext|>")
    save_folder(random_network(vocab_size=5, width=4, layers=1, heads=1), vocabulary, tmp_path)
    assert open_checkpoint(tmp_path).vocabulary == vocabulary
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert (theirs.encode("é a\n<|endoftext|>"), theirs.decode([3, 1, 2, 0])) == ([3, 1, 2, 0, 4], "é a\n")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "splitting"),
        ({"model": {"type": "WordPiece", "vocab": {}}}, "WordPiece"),
    ],
)
def test_a_tokenizer_that_cannot_be_reproduced_is_refused(change, cause, tiny_folder, tmp_path):
    description = json.loads((tiny_folder / "tokenizer.json").read_text()) | change
    (tmp_path / "tokenizer.json").write_text(json.dumps(description))
    with pytest.raises(UserError, match=cause):
        read_vocabulary(tmp_path)


def test_a_tokenizer_too_large_for_the_model_is_refused(tmp_path):
    save_folder(random_network(vocab_size=5, width=4, layers=1, heads=1), None, tmp_path)
    with pytest.raises(UserError, match="50257 tokens but the model has only 5"):
        open_checkpoint(tmp_path, tokenizer="gpt2")


def test_a_cached_model_opens_with_no_network():
    open_checkpoint("gpt2")
    script = "import socket; socket.socket.connect = socket.getaddrinfo = lambda *_: exit(9)\n"
    script += "from model.checkpoints import open_checkpoint; print(open_checkpoint('gpt2').vocabulary.size)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "50257\n"
