"""From files to the tokens that a run trains on."""

import gzip
import json
import tracemalloc

import numpy as np
import pytest
import torch

import model
from model import Tokenizer, UserError
from model.training import texts as texts_module
from model.training.corpus import Corpus
from model.training.recipe import Recipe
from model.training.texts import TrainingTexts
from tests.training.runs import TEXT, run
from tests.vocabularies import characters_of

RECIPE = {"steps": 1, "context": 4, "learning_rate": 1, "batch_size": 500}


def corpus_of(paths, tokenizer, folder, **flags):
    with TrainingTexts(paths, None, folder) as texts:
        return Corpus(texts, tokenizer, Recipe.of(RECIPE | flags), folder)


def test_the_end_of_each_file_is_held_out_and_never_trained_on(tmp_path):
    tokenizer = Tokenizer(characters_of("abYZ\n"))
    (tmp_path / "a").write_text("a" * 30 + "Y" * 10)
    (tmp_path / "b").write_text("b" * 15 + "Z" * 5)
    corpus = corpus_of([tmp_path / "a", tmp_path / "b"], tokenizer, tmp_path, validation=0.25)

    def seen(batch):
        return set(tokenizer.decode(torch.cat(batch).flatten().tolist()))

    assert tokenizer.decode(corpus.training) == "a" * 30 + "\n" + "b" * 15
    assert seen(corpus.training_batch(np.random.default_rng(0), step=0)) == set("ab\n")
    assert seen(*corpus.validation_batches()) == set("YZ\n")


def test_neither_the_text_nor_its_tokens_are_held_in_memory(tmp_path):
    tokenizer = model.load_tokenizer("gpt2")
    (tmp_path / "a.txt").write_text(" a" * 2_000_000)
    tracemalloc.start()
    corpus = corpus_of([tmp_path / "a.txt"], tokenizer, tmp_path)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (len(corpus.training), len(corpus.validation)) == (1_800_000, 200_000)
    assert peak < 3_000_000
    assert [path.name for path in tmp_path.iterdir()] == ["a.txt"]


def test_the_same_documents_in_any_format_give_the_same_run(tmp_path):
    lines = TEXT.read_text().splitlines()
    (tmp_path / "a.json").write_text(json.dumps([{"text": line} for line in lines]))
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress("\n".join(["text", *lines]).encode()))
    (tmp_path / "folder").mkdir()
    for number, line in enumerate(lines):
        (tmp_path / "folder" / f"{number:02}.txt").write_text(line)
    first, *others = (
        run(tmp_path / f"{name}.out", [tmp_path / name], steps=1) for name in ("a.json", "a.csv.gz", "folder")
    )
    assert others == [first, first]


def test_an_end_of_text_token_across_two_parts_adds_no_characters(tmp_path, monkeypatch):
    monkeypatch.setattr(texts_module, "_PART", 5)
    (tmp_path / "a.txt").write_text("abc<|endoftext|>" * 9 + "z")
    record = run(tmp_path / "out", [tmp_path / "a.txt"], steps=1)
    assert record.vocabulary.pieces == [b"a", b"b", b"c", b"z", b"<|endoftext|>"]


def test_a_run_is_not_written_among_its_own_texts(tmp_path):
    with pytest.raises(UserError, match="--out is inside"):
        run(tmp_path / "out", [tmp_path])


def test_a_resumed_run_reads_the_column_that_it_was_started_with(tmp_path):
    (tmp_path / "a.csv").write_text("text,other\n" + "aaaa,bcbc\n" * 20)
    started = run(tmp_path / "out", [tmp_path / "a.csv"], column="other", steps=1)
    assert started.vocabulary.pieces == [b"b", b"c", b"<|endoftext|>"]
    assert run(tmp_path / "out", [tmp_path / "a.csv"], resume=True) == started
