"""`LLM.score`, against transformers and plain PyTorch."""

import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import model
from model import LLM, Tokenizer, UserError
from model.engine import stats
from model.errors import NotFiniteError
from model.tokenizers.vocabulary import Vocabulary
from tests.checkpoints.tokenizer_kinds import KINDS
from tests.client import wait_until
from tests.scoring.small import TOKENIZER, logprobs_after, overflowing_network, small_network, token_logprobs
from tests.steps import random_network

END = 50256
CURLY = "“Wait,” she said 🙂.  It’s\ncafé time. "  # noqa: RUF001


def rows_computed(llm):
    return llm._thread.engine.stats.cells[stats.STEP_TOKENS][-1]


def test_tokens_match_transformers(gpt2, reference):
    ids = [END, *gpt2.tokenizer.encode(CURLY)]
    exact = logprobs_after(reference, ids[:-1])
    chosen = exact[range(len(exact)), ids[1:]]
    score = gpt2.score(CURLY, detail="tokens")
    assert [token.token_id for token in score.tokens] == ids[1:]
    assert [token.logprob for token in score.tokens] == pytest.approx(chosen.tolist(), abs=0.03)
    entropies = -(exact.exp() * exact).sum(1)
    assert [token.entropy for token in score.tokens] == pytest.approx(entropies.tolist(), abs=0.03)
    ranks = 1 + (exact > chosen[:, None]).sum(1)
    assert [token.rank for token in score.tokens] == pytest.approx(ranks.tolist(), rel=0.03, abs=1)
    assert score.token_count == len(chosen)
    assert score.perplexity == pytest.approx(math.exp(-chosen.mean()), rel=5e-3)
    assert score.logprob == gpt2.score(CURLY).logprob == gpt2.score(CURLY, detail="words").logprob


def test_a_word_counts_the_boundary_after_it(gpt2, reference):
    text = "The cat\nsleeps unaware"
    tokens = ["The", " cat", "\n", "sleep", "s", " unaware"]
    ids = [END, *gpt2.tokenizer.encode(text)]
    assert [gpt2.tokenizer.decode([id]) for id in ids[1:]] == tokens
    boundary_ids = [END, *(id for id in range(END) if gpt2.tokenizer.decode([id])[0].isspace())]
    boundary = logprobs_after(reference, ids)[:, boundary_ids].logsumexp(1).tolist()
    logprobs = token_logprobs(reference, ids)
    spans = [(0, 1), (1, 2), (2, 5), (5, 6)]

    plain = [sum(logprobs[first:end]) for first, end in spans]
    words = gpt2.score(text, detail="words", word_boundary=False).words
    assert [word.logprob for word in words] == pytest.approx(plain, abs=0.03)
    corrections = [boundary[end] - (boundary[first] if first else 0) for first, end in spans]
    corrected = gpt2.score(text, detail="words").words
    assert [new.logprob - old.logprob for new, old in zip(corrected, words, strict=True)] == pytest.approx(
        corrections, abs=0.01
    )


@settings(max_examples=60)
@given(st.text("ab é🙂“\n\xa0\u2009", max_size=14), st.text("ab é🙂\n", max_size=4))
def test_offsets_point_into_the_text_as_given(tiny, text, context):
    words = tiny.score(text, context, "words", word_boundary=False)
    assert [(word.text, word.start, word.end) for word in words.words] == [
        (match[0], *match.span()) for match in re.finditer(r"\S+", text)
    ]
    if text == text.rstrip():
        assert sum(word.logprob for word in words.words) == pytest.approx(words.logprob)
    tokens = tiny.score(text, context, "tokens").tokens
    assert {place for token in tokens for place in range(token.start, token.end)} == set(range(len(text)))
    for token in tokens[bool(context) :]:
        assert tiny.tokenizer.pieces[token.token_id] in token.text.encode()
        assert token.text == text[token.start : token.end]


def test_with_a_context_only_the_continuation_is_scored(gpt2):
    whole = gpt2.score("The capital of France is Paris today", detail="words").words
    last_two = sum(
        token.logprob for token in gpt2.score("The capital of France is Paris today", None, "tokens").tokens[5:]
    )
    for context, separator, text in [
        ("The capital of France is", "", " Paris today"),
        ("The capital of France is ", "", "Paris today"),
        ("The capital of France is", " ", "Paris today"),
    ]:
        score = gpt2.score(text, context, "words", separator=separator)
        assert (score.token_count, score.logprob) == (2, pytest.approx(last_two))
        assert [word.logprob for word in score.words] == [word.logprob for word in whole[-2:]]
    assert [token.text for token in gpt2.score("Hello", "Title\n\n", "tokens").tokens] == ["Hello"]


@pytest.mark.parametrize("context", ["Once upon a time", "one two three four five six " * 60])
def test_a_shared_context_is_computed_once(tiny, context):
    texts = [f" {number}" for number in range(300)]
    before = rows_computed(tiny)
    scores = tiny.score(texts, context.strip())
    assert rows_computed(tiny) - before == len(tiny.tokenizer.encode(context.strip())) + len(texts)
    assert scores[-1].logprob == tiny.score(context.strip() + texts[-1], detail="tokens").tokens[-1].logprob


def test_contexts_that_take_turns_are_each_computed_once(tiny):
    contexts = [f"Question {number} is this" for number in range(10)] * 4
    before = rows_computed(tiny)
    tiny.score([" yes"] * 40, contexts)
    assert rows_computed(tiny) - before == 10 * 4 + 40


def test_every_back_end_scores_alike_in_any_company(backend):
    network = small_network()
    texts = ["a", "the cat sat.", "x" * 31]
    with LLM(network, TOKENIZER, **backend) as llm:
        with ThreadPoolExecutor() as pool:
            writing = pool.submit(llm.generate, "abc", max_tokens=4, logprobs=2, seed=1)
            words = pool.submit(llm.score, texts[1], detail="words")
            scores = llm.score(texts, detail="tokens")
        assert writing.result() == llm.generate("abc", max_tokens=4, logprobs=2, seed=1)
        assert words.result() == llm.score(texts[1], detail="words")
        assert scores[1] == llm.score(texts[1], detail="tokens")
    for text, score in zip(texts, scores, strict=True):
        ids = [TOKENIZER.eos_id, *TOKENIZER.encode(text)]
        exact = logprobs_after(network, ids[:-1])
        assert [token.logprob for token in score.tokens] == pytest.approx(token_logprobs(network, ids), abs=0.03)
        entropies = -(exact.exp() * exact).sum(1)
        assert [token.entropy for token in score.tokens] == pytest.approx(entropies.tolist(), abs=0.03)
    ids = [TOKENIZER.eos_id, *TOKENIZER.encode("the ")]
    space = logprobs_after(network, ids[:-1])[-1, [*TOKENIZER.encode(" \n"), TOKENIZER.eos_id]].logsumexp(0).item()
    assert words.result().words[0].logprob == pytest.approx(sum(token_logprobs(network, ids)[:3]) + space, abs=0.05)


def test_a_long_text_is_scored_whole_in_overlapping_windows():
    network = small_network()
    text = "the quick brown fox jumps over the lazy dog. " * 2
    ids = [TOKENIZER.eos_id, *TOKENIZER.encode(text)]
    expected = token_logprobs(network, ids[:28])  # windows of 28 tokens that begin 14 apart
    for start in range(14, len(ids) - 14, 14):
        expected += token_logprobs(network, ids[start : start + 28])[13:]
    with LLM(network, TOKENIZER, plain=True) as llm:
        whole = llm.score(text, detail="tokens").tokens
        assert [token.logprob for token in whole] == pytest.approx(expected, abs=1e-4)
        rest = llm.score(text[50:], text[:50], "tokens").tokens
        assert [token.logprob for token in rest] == [token.logprob for token in whole[50:]]
        for length in (30, 31, 32, 41, 42):  # at the edges of the context and of a window
            words = llm.score(text[:length], detail="words").words
            assert [word.text for word in words] == text[:length].split()
            assert words[0] == llm.score("the", detail="words").words[0]


def test_without_a_start_token_the_first_token_has_no_score(gpt2, reference):
    score = gpt2.score("The cat sleeps", detail="tokens", start_token=False)
    expected = token_logprobs(reference, gpt2.tokenizer.encode("The cat sleeps"))
    assert [token.logprob for token in score.tokens] == [None, *(pytest.approx(each, abs=0.03) for each in expected)]
    assert score.token_count == 2
    words = gpt2.score(["The cat", "The"], detail="words", start_token=False)
    assert [[word.logprob is None for word in each.words] for each in words] == [[True, False], [True]]
    assert (words[1].logprob, words[1].token_count, words[1].perplexity) == (0, 0, None)


@pytest.mark.parametrize(("characters", "scored"), [("ab\n", 2), ("abc", 1)])
def test_a_vocabulary_without_an_end_token_starts_from_a_line_break(characters, scored):
    with LLM(small_network(vocab_size=3), Tokenizer(Vocabulary.of_characters(characters))) as llm:
        assert llm.score("ab", detail="words").token_count == scored


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_tokenizer(kind, tmp_path):
    kind(tmp_path)
    tokenizer = model.load_tokenizer(tmp_path)
    network = random_network(vocab_size=tokenizer.size, context=64, width=16, layers=1, heads=1)
    text = "The miller said 東京 ,  then left."
    with LLM(network, tokenizer, plain=True) as llm:
        tokens = llm.score(text, detail="tokens").tokens
        plain = llm.score(text, detail="words", word_boundary=False).words
        corrected = llm.score(text, detail="words").words
        continued = llm.score(text[11:], text[:11], "words").words
    start = tokenizer.start_ids or [tokenizer.eos_id]
    if start != [None]:
        ids = start + tokenizer.encode(text)
        expected = token_logprobs(network, ids)[len(start) - 1 :]
        assert [token.logprob for token in tokens] == pytest.approx(expected, abs=1e-4)
    assert [word.text for word in corrected] == text.split()
    miller = [token for token in tokens if token.start >= 3 and token.start < 10]
    assert {place for token in miller for place in range(token.start, token.end)} >= set(range(4, 10))
    assert plain[1].logprob == pytest.approx(sum(token.logprob for token in miller))
    assert [word.logprob for word in continued[1:]] == pytest.approx([word.logprob for word in corrected[3:]])
    has_no_use_for_boundaries = kind.__name__ in ("word_suffix", "word_level")
    assert (corrected[-1].logprob == pytest.approx(plain[-1].logprob, abs=1e-5)) == has_no_use_for_boundaries


def test_a_text_that_overflows_fails_alone():
    with LLM(overflowing_network(), TOKENIZER, plain=True) as llm:
        with pytest.raises(NotFiniteError, match=r"`text\[1\]`"):
            llm.score(["fine", "not! fine"])
        first, second, third = llm.score_each([("fine", ""), ("not! fine", ""), ("fine", None)])
        assert first == third == llm.score("fine")
        assert isinstance(second, NotFiniteError)
        with pytest.raises(NotFiniteError):
            llm.embed("not! fine", pooling="last")


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([["a", 3]], {}, r"`text\[1\]` should be text, not int"),
        ([["a"] * 99 + ["\ud800"]], {}, r"`text\[99\]` cannot be tokenized"),
        ([["a", "b"], ["c", "\ud800"]], {}, r"`context\[1\]` cannot be tokenized"),
        ([["a", "b"], ["c"]], {}, "1 entries for 2 texts"),
        ([None], {}, "`text` should be text or a list of texts"),
        (["a"], {"detail": "letters"}, "`detail` is not valid"),
        (["a"], {"start_tokens": False}, "Did you mean `start_token`"),
    ],
)
def test_a_mistake_is_named_before_any_work_is_done(tiny, arguments, options, message):
    before = rows_computed(tiny)
    with pytest.raises(UserError, match=message):
        tiny.score(*arguments, **options)
    assert rows_computed(tiny) == before


def test_nothing_to_score(tiny):
    assert tiny.score([]) == []
    assert [score.token_count for score in tiny.score(["", "a", ""], "Before ", "words")] == [0, 1, 0]


def test_an_endless_stream_is_read_as_it_is_needed_and_can_be_left(tiny):
    taken = 0

    def endless():
        nonlocal taken
        while True:
            taken += 1
            yield "some more text", ""

    scores = tiny.score_each(endless())
    assert next(scores).token_count == 3
    assert taken < 10_000
    scores.close()
    wait_until(lambda: not tiny._thread.engine.busy and not tiny._thread.measurements)
