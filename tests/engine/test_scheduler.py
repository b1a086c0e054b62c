"""The engine over a fake back end, against a naive loop."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from model.backends.step import Capacity
from model.tokenizers.vocabulary import Vocabulary
from tests.engine import naive
from tests.engine.fake import EOS, OVERFLOW, VOCAB, FakeBackend
from tests.engine.naive import CONTEXT
from tests.engine.rig import Rig

STORY = [(7 * i + i // 5) % VOCAB for i in range(3 * CONTEXT)]
ENDLESS = {"max_tokens": 30_000, "sliding_window": True, "ignore_eos": True}


def make_rig(overlapped=False, slots=3, rows=20, picks=5, pages=12, **rest):
    capacity = Capacity(slots, rows, picks, pages, VOCAB)
    return Rig(FakeBackend(capacity, overlapped), capacity, CONTEXT, (EOS,), **rest)


@st.composite
def requests(draw):
    options = draw(
        st.fixed_dictionaries(
            {
                "max_tokens": st.sampled_from([0, 1, 2, 9, 40, 70]),
                "n": st.integers(1, 3),
                "ignore_eos": st.booleans(),
                "sliding_window": st.booleans(),
            },
            optional={
                "logprobs": st.integers(0, 1),
                "echo": st.just(True),
                "no_repeat_ngram_size": st.integers(1, 3),
                "repetition_penalty": st.sampled_from([0.77, 1.93]),
                "presence_penalty": st.sampled_from([-0.413, 0.877]),
                "frequency_penalty": st.just(0.1371),
                "logit_bias": st.sampled_from([{0: 1.917}, {3: -2.13, 11: 0.519}]),
                "min_tokens": st.integers(1, 30),
                "allowed_token_ids": st.sampled_from([[0, 2], [1, 2, 3, 9]]),
                "stop_token_ids": st.just([2]),
            },
        )
    )
    longest = len(STORY) if options["sliding_window"] else CONTEXT - 1
    prompt = STORY[: draw(st.integers(1, longest))] + draw(st.lists(st.integers(0, 3)))
    return prompt[:longest], options


shapes = st.fixed_dictionaries(
    {
        "overlapped": st.booleans(),
        "rows": st.integers(3, 70),
        "picks": st.integers(3, 9),
        "pages": st.integers(4, 14),
        "idle_pages": st.integers(0, 14),
    }
)
arrivals = st.tuples(requests(), st.integers(0, 12), st.none() | st.integers(0, 30))  # then steps, and who leaves


@settings(max_examples=200)
@given(shapes, st.lists(arrivals, min_size=1, max_size=8))
def test_every_request_ends_once_with_the_naive_tokens_and_pages_are_conserved(shape, arrivals):
    rig = make_rig(**shape)
    asked = []
    cancelled = set()
    for (prompt, options), pause, leaver in arrivals:
        asked.append((rig.submit(prompt, **options), prompt, options))
        for _ in range(pause):
            rig.step()
        if leaver is not None and leaver < len(rig.clients):
            rig.cancel(leaver)
            cancelled.add(leaver)
    rig.finish()

    assert (rig.scheduler.pages.held, len(rig.scheduler.slots.free), len(rig.scheduler.queue)) == (0, 3, 0)
    for ids, prompt, options in asked:
        tokens, ending, logprobs = naive.generate(prompt, **options)
        for id in ids:
            if id in cancelled:
                assert rig.tokens[id] == tokens[: len(rig.tokens[id])]
                continue
            assert (rig.tokens[id], rig.endings[id]) == (tokens, ending)
            assert rig.logprobs[id] == pytest.approx(logprobs if "logprobs" in options else [])
            is_scored = {"logprobs", "echo"} <= options.keys() and id == ids[0]
            assert rig.prompt_logprobs[id] == pytest.approx(naive.score(prompt, **options) if is_scored else [])


@pytest.mark.parametrize("length", [5, 32, 33, 40])
def test_n_samples_compute_the_prompt_once(length):
    rig = make_rig()
    rig.submit(STORY[:length], n=8, max_tokens=1)
    rig.finish()
    assert rig.backend.rows_computed == length + 7  # each further sample needs one row to draw from


def test_a_continued_text_computes_only_what_is_new_and_tenants_share_nothing():
    rig = make_rig(overlapped=True)
    [first] = rig.submit(STORY[:20], cache_salt="a", max_tokens=15, ignore_eos=True)
    rig.finish()
    for salt, rows in (("a", 3), ("b", 35)):
        rig.backend.rows_computed = 0
        rig.submit(STORY[:20] + rig.tokens[first], cache_salt=salt, max_tokens=1)
        rig.finish()
        assert rig.backend.rows_computed == rows


@pytest.mark.parametrize("options", [{}, {"min_tokens": 5, "repetition_penalty": 1.1}])
def test_guesses_save_steps(options):
    rig = make_rig()
    [id] = rig.submit([1, 2, 3, 4, 1, 2], max_tokens=48, ignore_eos=True, **options)
    rig.finish()
    assert len(rig.tokens[id]) == 48
    assert rig.backend.steps < 40


def test_min_tokens_costs_nothing_once_it_is_reached():
    rig = make_rig()
    rig.submit([1], min_tokens=1, **ENDLESS)
    rig.submit([2], min_tokens=20, **ENDLESS)
    rig.step()
    assert len(rig.scheduler.slots.edited) == 1
    for _ in range(20):
        rig.step()
    assert not rig.scheduler.slots.edited


def test_a_running_stream_gets_a_token_in_every_step_of_a_long_prompt():
    rig = make_rig(rows=8)
    [stream] = rig.submit([5], max_tokens=40, ignore_eos=True)
    rig.step()
    [long] = rig.submit(STORY[:50], max_tokens=1)
    while long not in rig.endings:
        before = len(rig.tokens[stream])
        rig.step()
        assert len(rig.tokens[stream]) > before


def test_neither_large_nor_small_requests_starve():
    rig = make_rig(pages=4)
    rig.submit([1], max_tokens=5, ignore_eos=True)
    [whole_cache] = rig.submit(STORY[:50], max_tokens=6)
    many = rig.submit([2], n=50, max_tokens=3)
    [small] = rig.submit([3], max_tokens=3)
    for _ in range(40):
        rig.submit([4], max_tokens=5)
        rig.step()
    assert {whole_cache, small} <= rig.endings.keys()
    assert many[-1] not in rig.endings


@pytest.mark.parametrize("overlapped", [False, True])
@pytest.mark.parametrize(
    ("count", "large"),
    [
        (1, {"n": 12, "max_tokens": 50}),
        (1, {"n": 12, "max_tokens": 90}),
        (3, {"max_tokens": 90}),
        (12, {"max_tokens": 90}),
    ],
    ids=["one request", "one that slides", "slots full of sliding ones", "and a queue of them"],
)
@pytest.mark.parametrize("pause", [3, 20, 47])
def test_a_small_request_is_answered_at_once_beside_large_ones_whose_tokens_stay_the_same(
    overlapped, count, large, pause
):
    rig = make_rig(overlapped)
    large |= {"ignore_eos": True, "sliding_window": large["max_tokens"] > CONTEXT, "frequency_penalty": 0.1371}
    ids = [id for _ in range(count) for id in rig.submit([1], **large)]
    for _ in range(pause):
        rig.step()
    [small] = rig.submit([3, 4], max_tokens=1)
    assert rig.steps_until_ended(small) <= 3
    rig.finish()
    assert [rig.tokens[id] for id in ids] == [naive.generate([1], **large)[0]] * len(ids)


def test_a_small_request_with_a_long_prompt_takes_the_pages_of_several_sequences():
    rig = make_rig(slots=4, rows=60, pages=8)
    large = {"n": 12, "max_tokens": 30, "ignore_eos": True}
    ids = rig.submit([1], **large)
    for _ in range(3):
        rig.step()
    [small] = rig.submit(STORY[:55], max_tokens=1)
    assert rig.steps_until_ended(small) <= 2
    rig.finish()
    assert rig.scheduler.preemptions == 2
    assert [rig.tokens[id] for id in ids] == [naive.generate([1], **large)[0]] * 12


def test_sliding_requests_take_turns_with_those_that_wait():
    rig = make_rig()
    ids = [rig.submit([1], **ENDLESS)[0] for _ in range(9)]
    for _ in range(200):
        rig.step()
    assert all(rig.tokens[id] for id in ids)


def test_preemption_wastes_a_bounded_share_and_the_large_request_ends_among_endless_small_ones():
    rig = make_rig(slots=1, idle_pages=0)
    [large] = rig.submit([1], **ENDLESS | {"max_tokens": 400})
    small = 0
    while large not in rig.endings:
        if not rig.scheduler.queue:
            rig.submit([3], max_tokens=1)
            small += 1
        rig.step()
    alone = make_rig(slots=1, idle_pages=0)
    alone.steps_until_ended(alone.submit([1], **ENDLESS | {"max_tokens": 400})[0])
    assert rig.scheduler.preemptions > 10
    assert rig.backend.rows_computed <= 2 * (alone.backend.rows_computed + small + 4 * CONTEXT)


@pytest.mark.parametrize("overlapped", [False, True])
@pytest.mark.parametrize("options", [{"max_tokens": 5}, {"max_tokens": 0, "echo": True, "logprobs": 1}])
def test_a_row_that_is_not_finite_fails_its_own_sequence_and_leaves_nothing_to_reuse(overlapped, options):
    rig = make_rig(overlapped)
    [bystander] = rig.submit([5], max_tokens=20, ignore_eos=True)
    [broken] = rig.submit([*STORY[:20], *OVERFLOW, 1], **options)
    rig.finish()
    assert (rig.endings[broken], rig.tokens[broken]) == ("not_finite", [])
    assert rig.tokens[bystander] == naive.generate([5], max_tokens=20, ignore_eos=True)[0]
    rig.backend.rows_computed = 0
    rig.submit(STORY[:20], max_tokens=1)
    rig.finish()
    assert rig.backend.rows_computed == 20


def test_a_full_queue_refuses_and_a_client_that_is_gone_frees_everything():
    rig = make_rig(max_queue=2)
    ids = [rig.submit([1], max_tokens=50, ignore_eos=True)[0] for _ in range(3)]
    rig.step()
    assert rig.refused == ids[2:]
    rig.engine.cancel(0)
    assert [sequence.id for sequence in rig.scheduler.slots.running.values()] == [ids[1]]


@pytest.mark.parametrize("overlapped", [False, True])
@pytest.mark.parametrize("rows", [4, 20])
def test_grammars_and_beams_give_the_same_among_others_as_alone(overlapped, rows):
    """Among others they are preempted, and their guesses, steps and cached pages all differ."""
    letters = Vocabulary.of_characters("_abcdefghijk")
    requests = [
        ([1], {"regex": "(abc[d-k]{2}){30}", "max_tokens": 200, "sliding_window": True, "frequency_penalty": 0.1371}),
        (STORY[:30], {"num_beams": 4, "n": 2, "max_tokens": 12}),
        ([2], {"regex": "[a-c]{40}kk?", "n": 3, "max_tokens": 50}),
        *(([first], {"max_tokens": 1, "regex": "[ab]"}) for first in range(9)),
        ([5], {"num_beams": 2, "max_tokens": 3, "no_repeat_ngram_size": 1}),
    ]

    def results(rig, requests):
        ids = []
        for prompt, options in requests:
            ids += rig.submit(prompt, **options)
            while rig.engine.compiler.waiting:
                rig.step()
            for _ in range(3):
                rig.step()
        rig.finish()
        assert rig.scheduler.pages.held == 0
        return [(rig.tokens[id], rig.endings[id]) for id in ids]

    alone = [each for request in requests for each in results(make_rig(vocabulary=letters), [request])]
    crowded = make_rig(overlapped, rows=rows, vocabulary=letters)
    assert results(crowded, requests) == alone
    assert (len(alone[0][0]), alone[0][1]) == (150, "complete")
    assert crowded.scheduler.preemptions
