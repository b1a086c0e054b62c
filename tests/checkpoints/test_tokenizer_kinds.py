"""Every kind of tokenizer against transformers: ids, text, streams, offsets and exports."""

import json
import random
import shutil

import msgspec
import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, GPT2Config

import model
from model import Tokenizer, UserError
from model.checkpoints import open_checkpoint
from model.tokenizers import huggingface, long_texts
from model.tokenizers.vocabulary import Vocabulary
from tests.checkpoints import tokenizer_kinds
from tests.checkpoints.samples import edit_json
from tests.checkpoints.tokenizer_kinds import KINDS, SENTENCES, decoded, prompt_ids

FRAGMENTS = [*" ".join(SENTENCES).split(), " ", " ", "  ", "\n", "🌍", "Ｚ", "</s>", "[SEP]", "\ufffd"]  # noqa: RUF001
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=20).map("".join)


@pytest.fixture(scope="module", params=KINDS)
def folder(request, tmp_path_factory):
    request.param(path := tmp_path_factory.mktemp(request.param.__name__))
    return path


@pytest.fixture(scope="module")
def ours(folder):
    """As an HTTP worker has it."""
    sent = msgspec.msgpack.encode(model.load_tokenizer(folder).vocabulary)
    return Tokenizer(msgspec.msgpack.decode(sent, type=Vocabulary))


@pytest.fixture(scope="module")
def theirs(folder):
    return AutoTokenizer.from_pretrained(folder)


@settings(max_examples=50)
@given(text=TEXTS)
def test_ids_and_text_are_those_of_transformers(ours, theirs, text):
    ids = ours.encode(text)
    assert ids == theirs.encode(text, add_special_tokens=False)
    assert ours.decode(ids) == decoded(theirs, ids)


def test_a_prompt_gets_the_tokens_that_go_before_a_text(ours, theirs):
    assert ours.start_ids + ours.encode("The miller") == prompt_ids(theirs, "The miller")
    assert (ours.size, ours.eos_id) == (len(theirs), theirs.eos_token_id)


@settings(max_examples=50)
@given(prompt=TEXTS, continuation=TEXTS)
def test_streamed_pieces_join_to_what_transformers_decodes_after_the_prompt(ours, theirs, prompt, continuation):
    before = ours.start_ids + ours.encode("It" + prompt)
    new = ours.encode(continuation)
    streamed = b"".join(map(ours.decode_stream(before), new)).decode()
    assert decoded(theirs, before) + streamed == decoded(theirs, before + new)


def test_a_stream_takes_any_tokens_in_any_order(ours, theirs):
    """Bytes that make no character are the one difference: transformers blanks out their whole run."""
    generator = random.Random(0)
    for _ in range(50):
        ids = generator.choices(range(ours.size), k=6)
        streamed = b"".join(map(ours.decode_stream(ids[:2]), ids[2:])).decode(errors="replace")
        whole = decoded(theirs, ids)
        prompt = decoded(theirs, ids[:2])
        assert "\ufffd" in prompt + whole or prompt + streamed == whole


def test_offsets_point_into_the_text(ours, theirs):
    text = "Café  prices 東京 rose"
    spans = theirs(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
    for (start, stop), (first, last) in zip(ours.offsets(text), spans, strict=True):
        # A token that is part of a character has only its own bytes, where transformers gives the whole character.
        assert len(text[:first].rstrip().encode()) <= start <= stop <= len(text[:last].encode())
    assert ours.offsets(text)[-1][1] == len(text.encode())


def test_a_long_text_in_parts_has_the_ids_of_the_whole(ours, theirs, monkeypatch):
    monkeypatch.setattr(long_texts, "PART", 1000)
    text = "".join(random.Random(0).choices([*FRAGMENTS, *[" "] * 20], k=6000))
    parts = list(ours.encode_stream(text[start : start + 777] for start in range(0, len(text), 777)))
    assert len(parts) > 10
    assert [index for part in parts for index in part] == theirs.encode(text, add_special_tokens=False, verbose=False)


def test_a_long_run_without_white_space_is_cut_too_and_loses_no_text(ours, theirs, monkeypatch):
    monkeypatch.setattr(long_texts, "PART", 1000)
    parts = list(ours.encode_stream(["e" * 9001]))
    whole = decoded(theirs, theirs.encode("e" * 9001, add_special_tokens=False, verbose=False))
    assert len(parts) > 5
    assert ours.decode(index for part in parts for index in part).count("e") == whole.count("e")


def test_an_export_reads_the_same_here_and_in_transformers(ours, theirs, tmp_path, monkeypatch):
    huggingface.write(ours.vocabulary, tmp_path)
    text = " ".join(SENTENCES)
    assert AutoTokenizer.from_pretrained(tmp_path).encode(text) == theirs.encode(text)
    assert model.load_tokenizer(tmp_path).encode(text) == ours.encode(text)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    again = model.load_tokenizer(tmp_path)
    assert (again.encode(text), again.start_ids, again.pieces) == (ours.encode(text), ours.start_ids, ours.pieces)
    assert again.special_tokens == ours.special_tokens


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_vocab_txt_alone_is_wordpiece(newline, tmp_path):
    tokenizer_kinds.wordpiece(tmp_path)
    (alone := tmp_path / "alone").mkdir()
    (alone / "words.txt").write_text((tmp_path / "vocab.txt").read_text(), "utf-8-sig", newline=newline)
    expected = AutoTokenizer.from_pretrained(tmp_path).encode(SENTENCES[3], add_special_tokens=False)
    assert model.load_tokenizer(alone / "words.txt").encode(SENTENCES[3]) == expected


def test_a_sentencepiece_model_alone_gives_sentencepieces_ids(tmp_path):
    tokenizer_kinds.unigram(tmp_path)
    (tmp_path / "tokenizer_config.json").unlink()
    path = (tmp_path / "spiece.model").rename(tmp_path / "mine.model")
    expected = sentencepiece.SentencePieceProcessor(str(path)).encode(SENTENCES[0])
    assert model.load_tokenizer(path).encode(SENTENCES[0]) == expected


@pytest.mark.parametrize("named", [None, "GPT2Tokenizer", "GPT2TokenizerFast", "MyOwnTokenizer"])
def test_a_tokenizer_json_of_another_kind_is_not_rebuilt_as_gpt2s(named, tmp_path):
    tokenizer_kinds.word_level(tmp_path)
    expected = AutoTokenizer.from_pretrained(tmp_path).encode(SENTENCES[0])
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class=named)
    GPT2Config().save_pretrained(tmp_path)
    assert model.load_tokenizer(tmp_path).encode(SENTENCES[0]) == expected


def test_a_word_that_a_vocabulary_without_an_unknown_token_lacks_is_named(tmp_path):
    definition = {"pre_tokenizer": {"type": "Whitespace"}, "added_tokens": []}
    definition["model"] = {"type": "WordLevel", "vocab": {"C": 0, "l": 1}, "unk_token": "?"}
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    with pytest.raises(UserError, match="lacks the word 'Cl'"):
        model.load_tokenizer(tmp_path).encode("C l Cl")


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: (folder / "tokenizer.json").write_text('{"model": {"type": "Wo'), "cannot be read"),
        (lambda folder: (folder / "tokenizer.json").write_text("version https://git-lfs.github.com"), "git lfs pull"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "not the tokens that go with it"),
        (lambda folder: edit_json(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["a.B"]}), "never run"),
    ],
)
def test_files_that_cannot_be_read_are_never_replaced_by_gpt2s(spoil, cause, tiny_folder, tmp_path):
    spoil(shutil.copytree(tiny_folder, tmp_path / "copy"))
    with pytest.raises(UserError, match=cause):
        open_checkpoint(tmp_path / "copy")


def test_the_cache_follows_the_files_and_may_be_damaged_or_unusable(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    tokenizer_kinds.word_level(tmp_path)
    assert model.load_tokenizer(tmp_path).chat_template is None
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    assert model.load_tokenizer(tmp_path).chat_template == "{{ messages }}"
    entries = list((tmp_path / "cache").rglob("*.msgpack"))
    assert len(entries) == 2
    for entry in entries:
        entry.write_bytes(entry.read_bytes()[:100])
    assert model.load_tokenizer(tmp_path).chat_template == "{{ messages }}"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "tokenizer.json"))  # a file, so nothing can be put in it
    assert model.load_tokenizer(tmp_path).chat_template == "{{ messages }}"
