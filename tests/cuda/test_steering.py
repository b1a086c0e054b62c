"""Options that edit the logits between the CUDA back end's two graphs, while the host runs a step ahead."""

import re

import pytest

from model import LLM
from tests.backends.kernels import needs_triton
from tests.scoring.small import TOKENIZER, small_network

pytestmark = needs_triton

PROMPT = "the cat"
PATTERN = r"[a-f]{2}\.[x-z]"


@pytest.fixture(scope="module")
def engines():
    """The Triton kernels, in their interpreter unless there is a card, and plain PyTorch."""
    network = small_network()
    with (
        LLM(network, TOKENIZER, device="cuda", max_batch=3, step_tokens=16) as kernels,
        LLM(network, TOKENIZER, device="cpu", plain=True) as plain,
    ):
        assert "Triton" in kernels.info.backend
        yield kernels, plain


def greedy(engines, **options):
    """The two engines have to agree."""
    ours, expected = (llm.generate(PROMPT, temperature=0, seed=0, **{"max_tokens": 4} | options) for llm in engines)
    assert ours == expected
    return ours


def test_a_pattern_is_kept_to(engines):
    assert re.fullmatch(PATTERN, greedy(engines, regex=PATTERN, max_tokens=8).text)
    assert re.fullmatch(PATTERN, engines[0].generate(PROMPT, regex=PATTERN, seed=1).text)


def test_beams_find_the_same_texts(engines):
    first, second = greedy(engines, num_beams=2, n=2, max_tokens=3).choices
    assert first.text != second.text


def test_bans_change_the_text(engines):
    start = engines[1].generate(PROMPT, temperature=0, max_tokens=2).text
    assert start not in greedy(engines, bad_words=[start]).text
    assert set(greedy(engines, allowed_token_ids=TOKENIZER.encode("qrsu"), no_repeat_ngram_size=1).text) == set("qrsu")
