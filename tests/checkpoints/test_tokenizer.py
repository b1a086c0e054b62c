"""The tokenizer against transformers', from each kind of file."""

import json
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoTokenizer

from model.checkpoints import open_checkpoint, save_folder
from model.errors import UserError
from model.tokenizers.tokenizer import Tokenizer, read_vocabulary
from tests.steps import random_network
from tests.vocabularies import characters_of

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
    assert vocabulary.is_gpt2 == (request.param == "gpt2")  # only that runs on tiktoken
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
    vocabulary = characters_of("a é\n", "<|endoftext|>")
    save_folder(random_network(vocab_size=5, width=4, layers=1, heads=1), vocabulary, tmp_path)
    assert open_checkpoint(tmp_path).vocabulary == vocabulary
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert (theirs.encode("é a\n<|endoftext|>"), theirs.decode([3, 1, 2, 0])) == ([3, 1, 2, 0, 4], "é a\n")


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda tokenizer: tokenizer.decode([-1]), "no token -1"),
        (lambda tokenizer: tokenizer.decode([5, 50257]), "no token 50257"),
        (lambda tokenizer: tokenizer.decode([[1, 2]]), "one row at a time"),
        (lambda tokenizer: tokenizer.decode("hi"), "integers"),
        (lambda tokenizer: tokenizer.decode([1], skip_special_tokens=True), "skip_special_tokens"),
        (lambda tokenizer: tokenizer.encode(["a", "b"]), "one text at a time"),
        (lambda tokenizer: tokenizer.encode("a\ud83d"), "surrogate"),
        (lambda tokenizer: Tokenizer("gpt2"), "load_tokenizer"),
    ],
)
def test_a_wrong_call_is_explained(gpt2, call, cause):
    with pytest.raises(UserError, match=cause):
        call(gpt2)
