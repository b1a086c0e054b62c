import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis.strategies import integers

from model import Tokenizer, UserError, WindowDataset, data_loader
from tests.vocabularies import characters_of

LETTERS = Tokenizer(characters_of("abcdefghijk", "<|endoftext|>"))


def texts(loader):
    return [[LETTERS.decode(row.tolist()) for row in inputs] for inputs, _ in loader]


@given(integers(2, 60), integers(1, 20), integers(1, 25))
def test_windows_step_by_the_stride_and_reach_the_last_token(count, length, stride):
    windows = list(WindowDataset(np.arange(count, dtype=np.uint16), length, stride))
    for inputs, targets in windows:
        assert inputs.equal(inputs[0] + torch.arange(min(length, count - 1)))
        assert targets.equal(inputs + 1)
    *starts, last = [int(inputs[0]) for inputs, _ in windows]
    assert starts == list(range(0, last, stride))
    assert windows[-1][1][-1] == count - 1


def test_a_stride_of_one_copies_nothing():
    tokens = np.zeros(1_000_000, np.int32)
    tracemalloc.start()
    windows = WindowDataset(tokens, 1024, 1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(windows) == 1_000_000 - 1024
    assert peak < tokens.nbytes / 10


def test_documents_are_joined_with_the_end_of_text_token_and_a_short_text_gives_a_batch():
    [(inputs, targets)] = data_loader(["ab", "", "c<|endoftext|>d"], LETTERS, drop_last=True)
    assert (inputs.tolist(), targets.tolist()) == ([[0, 1, 11, 2, 11]], [[1, 11, 2, 11, 3]])


def test_batches():
    def batches(**options):
        return texts(data_loader("abcdefghijk", LETTERS, length=3, stride=2, **options))

    assert batches(batch_size=2, shuffle=False) == [["abc", "cde"], ["efg", "ghi"], ["hij"]]
    assert batches(batch_size=2, shuffle=False, drop_last=True) == [["abc", "cde"], ["efg", "ghi"]]
    assert batches(seed=1) == batches(seed=1) != batches(seed=2)
    assert [sorted(*batches(seed=1))] == batches(shuffle=False)


@pytest.mark.parametrize(("text", "options"), [("a", {}), ("abc", {"stride": 0}), ("abc", {"batch_size": 0})])
def test_refusals(text, options):
    with pytest.raises(UserError):
        data_loader(text, LETTERS, **options)
