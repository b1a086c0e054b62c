"""The engine over a fake back end, against a naive loop."""

from collections import defaultdict
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.engine.engine import Engine
from app.engine.messages import Options, Prompt, Submit
from app.engine.scheduler import Scheduler
from app.metrics import Ledger
from model.backends.step import Capacity
from tests.engine.fake import EOS, VOCAB, FakeBackend, logits_after

CONTEXT = 56


class Rig:
    def __init__(self, overlapped=False, slots=3, rows=20, picks=5, pages=12, idle=12, max_queue=100):
        capacity = Capacity(slots, rows, picks, pages, VOCAB)
        self.backend = FakeBackend(capacity, overlapped)
        self.scheduler = Scheduler(capacity, CONTEXT, EOS, idle, self.backend.spare_rows)
        self.engine = Engine(self.backend, self.scheduler, max_queue, Ledger())
        self.tokens, self.scores, self.prompt_scores = defaultdict(list), defaultdict(list), defaultdict(list)
        self.endings, self.refused, self.next_id = {}, [], 0

    def submit(self, prompt, n=1, tenant=b"", **options):
        """Returns the sequences' ids. Each request has one of two owners."""
        first, self.next_id = self.next_id, self.next_id + n
        self.engine.submit(first % 2, Submit(first, [Prompt(prompt)], Options(**options), n, tenant=tenant))
        return range(first, self.next_id)

    def advance(self):
        for update in self.engine.advance().values():
            for id, token in zip(update.ids, update.tokens, strict=True):
                assert id not in self.endings
                self.tokens[id].append(token)
            for scores, kept in ((update.scores, self.scores), (update.prompt_scores, self.prompt_scores)):
                for id, score in scores:
                    kept[id].append(score.logprob)
            for id, ending in update.endings:
                assert id not in self.endings
                self.endings[id] = ending
            self.refused += update.refused
        pages = self.scheduler.pages
        held = [page for sequence in self.scheduler.running.values() for page in sequence.pages]
        assert sorted([*pages.free, *pages.idle, *set(held)]) == list(range(pages.count))
        assert pages.holders == [held.count(page) for page in range(pages.count)]

    def finish(self):
        for _ in range(10_000):
            if not self.engine.busy:
                return
            self.advance()
        raise AssertionError("the engine never came to rest")


def naive(prompt, max_tokens, ignore_eos=False, sliding_window=False, no_repeat_ngram_size=0, **_):
    window, tokens, scores = list(prompt), [], []
    while len(tokens) < max_tokens and (len(window) < CONTEXT or sliding_window):
        window = window[-CONTEXT // 2 :] if len(window) == CONTEXT else window
        logits = logits_after(window)
        logprobs = logits.log_softmax(0)
        banned = {b for a, b in pairwise(window) if a == window[-1] and no_repeat_ngram_size}
        logits[list(banned) if len(banned) < VOCAB else []] = -1
        window.append(token := int(logits.argmax()))
        tokens.append(token)
        scores.append(float(logprobs[token]))
        if token == EOS and not ignore_eos:
            return tokens, "eos", scores
    return tokens, "length", scores


STORY = [(7 * i + i // 5) % VOCAB for i in range(CONTEXT)]
prompts = st.builds(
    lambda n, tail: (STORY[:n] + tail)[: CONTEXT - 1], st.integers(1, CONTEXT), st.lists(st.integers(0, 3))
)
options = st.fixed_dictionaries(
    {"max_tokens": st.integers(0, 70), "ignore_eos": st.booleans(), "sliding_window": st.booleans()},
    optional={"logprobs": st.just(1), "prompt_logprobs": st.just(0), "no_repeat_ngram_size": st.just(2)},
)
requests = st.tuples(prompts, st.integers(1, 3), options, st.integers(0, 12), st.none() | st.integers(0, 30))
shapes = st.fixed_dictionaries(
    {
        "overlapped": st.booleans(),
        "rows": st.integers(3, 70),
        "picks": st.integers(3, 9),
        "pages": st.integers(4, 14),
        "idle": st.integers(0, 14),
    }
)


@settings(max_examples=200)
@given(shapes, st.lists(requests, min_size=1, max_size=8))
def test_every_request_ends_once_with_the_naive_tokens_and_pages_are_conserved(shape, requests):
    rig, asked, cancelled = Rig(**shape), {}, set()
    for prompt, n, options, pause, victim in requests:
        ids = rig.submit(prompt, n, **options)
        asked.update(dict.fromkeys(ids, (prompt, options, ids[0])))
        for _ in range(pause):
            rig.advance()
        if victim in asked:
            rig.engine.cancel(asked[victim][2] % 2, [victim])
            cancelled.add(victim)
    rig.finish()

    assert (rig.scheduler.pages.held, len(rig.scheduler.free_slots), len(rig.scheduler.queue)) == (0, 3, 0)
    for id, (prompt, options, first) in asked.items():
        tokens, ending, scores = naive(prompt, **options)
        if id in cancelled:
            assert rig.tokens[id] == tokens[: len(rig.tokens[id])]
            continue
        assert (rig.tokens[id], rig.endings[id]) == (tokens, ending)
        assert rig.scores[id] == pytest.approx(scores if "logprobs" in options else [])
        scored = range(1, len(prompt)) if "prompt_logprobs" in options and id == first else []
        expected = [float(logits_after(prompt[:i]).log_softmax(0)[prompt[i]]) for i in scored]
        assert rig.prompt_scores[id] == pytest.approx(expected)


@pytest.mark.parametrize("length", [5, 32, 33, 40])
def test_n_samples_compute_the_prompt_once(length):
    rig = Rig()
    rig.submit(STORY[:length], n=8, max_tokens=1)
    rig.finish()
    assert rig.backend.rows_computed == length + 7  # each further sample needs one row to draw from


def test_a_continued_text_computes_only_what_is_new_and_tenants_share_nothing():
    rig = Rig(overlapped=True)
    [first] = rig.submit(STORY[:20], tenant=b"a", max_tokens=15, ignore_eos=True)
    rig.finish()
    for tenant, rows in ((b"a", 3), (b"b", 35)):
        rig.backend.rows_computed = 0
        rig.submit(STORY[:20] + rig.tokens[first], tenant=tenant, max_tokens=1)
        rig.finish()
        assert rig.backend.rows_computed == rows


@pytest.mark.parametrize("options", [{}, {"min_tokens": 5, "repetition_penalty": 1.1}])
def test_guesses_save_steps(options):
    rig = Rig()
    [id] = rig.submit([1, 2, 3, 4, 1, 2], max_tokens=48, ignore_eos=True, **options)
    rig.finish()
    assert len(rig.tokens[id]) == 48
    assert rig.backend.steps < 40


def test_a_running_stream_gets_a_token_in_every_step_of_a_long_prompt():
    rig = Rig(rows=8)
    [stream] = rig.submit([5], max_tokens=40, ignore_eos=True)
    rig.advance()
    [long] = rig.submit(STORY[:50], max_tokens=1)
    while long not in rig.endings:
        before = len(rig.tokens[stream])
        rig.advance()
        assert len(rig.tokens[stream]) > before


def test_neither_large_nor_small_requests_starve():
    rig = Rig(pages=4)
    rig.submit([1], max_tokens=5, ignore_eos=True)
    [whole_cache] = rig.submit(STORY[:50], max_tokens=6)
    many = rig.submit([2], n=50, max_tokens=3)
    [small] = rig.submit([3], max_tokens=3)
    for _ in range(40):
        rig.submit([4], max_tokens=5)
        rig.advance()
    assert {whole_cache, small} <= rig.endings.keys()
    assert many[-1] not in rig.endings


def test_a_full_queue_refuses_and_an_owner_that_is_gone_frees_everything():
    rig = Rig(max_queue=2)
    ids = [rig.submit([1], max_tokens=50, ignore_eos=True)[0] for _ in range(3)]
    rig.advance()
    assert rig.refused == ids[2:]
    rig.engine.cancel(0)
    assert [sequence.id for sequence in rig.scheduler.running.values()] == [ids[1]]
