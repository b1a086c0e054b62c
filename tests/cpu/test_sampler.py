"""The Numba sampler against the plain one, and the plain one against transformers."""

import pytest
import torch
import transformers

from model.backends.cpu.backend import CpuBackend
from model.backends.step import NOT_FINITE, Capacity
from model.networks.sampling import filtered
from tests.steps import draws, page_table, random_network, step

VOCAB = 700
DRAWS = 6000
LOGITS = torch.randn(VOCAB, generator=torch.Generator().manual_seed(0)) * 3 - 90  # GPT-2's lie near -90
FILTERS = [
    {"temperature": 1.0},
    {"temperature": 0.6},
    {"temperature": 2.0, "top_k": 7},
    {"temperature": 0.8, "top_p": 0.7},
    {"temperature": 1.0, "min_p": 0.1},
    {"temperature": 3.0, "top_k": 20, "top_p": 0.6},
    {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "min_p": 0.2},
    {"temperature": 1.0, "typical_p": 0.4},
    {"temperature": 1.5, "top_k": 50, "top_p": 0.9, "min_p": 0.02, "typical_p": 0.5},
]


@pytest.fixture(scope="module")
def draw():
    network = random_network(vocab_size=VOCAB, context=16, width=16, layers=1, heads=1)
    backend = CpuBackend(network, Capacity(1, DRAWS, DRAWS, 1, VOCAB), 2)

    def run(logits, keys=range(DRAWS), **filters):
        one = step(page_table(1, 16), (0, 0, [0]), picks=[0] * len(keys), draw=draws(keys, **filters))
        backend.forward(one)[:] = logits
        return backend.draw(one).clone()

    return run


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_the_plain_filters_are_those_of_transformers(filters):
    warpers = {
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
        "typical_p": transformers.TypicalLogitsWarper,
    }
    theirs = LOGITS[None]
    for name, value in filters.items():
        theirs = warpers[name](value)(None, theirs)
    ours = filtered(LOGITS, **filters)
    assert torch.equal(ours.isinf(), theirs[0].isinf())
    torch.testing.assert_close(ours.softmax(0), theirs[0].softmax(0))


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_draws_follow_the_filtered_distribution(draw, filters):
    expected = DRAWS * filtered(LOGITS, **filters).softmax(0)
    counts = draw(LOGITS, **filters).bincount(minlength=VOCAB)
    assert counts[expected == 0].sum() == 0
    assert ((counts - expected).abs() <= 4.5 * expected.sqrt() + 2).all()


@pytest.mark.parametrize(
    "filters",
    [{"temperature": 0}, {"temperature": 1e-6}, {"top_k": 1}, {"top_p": 1e-9}, {"top_p": 0}, {"min_p": 1}],
    ids=str,
)
def test_the_narrowest_filters_leave_the_likeliest_token(draw, filters):
    assert set(draw(LOGITS, range(50), **filters).tolist()) == {int(LOGITS.argmax())}


@pytest.mark.parametrize("filters", [{}, {"top_k": 1}, {"top_k": 300}, {"top_p": 0.1}, {"typical_p": 0}], ids=str)
def test_ties_stay_together_and_banned_tokens_never_come(draw, filters):
    logits = torch.full((VOCAB,), -torch.inf)
    logits[[0, 300, VOCAB - 1]] = 0
    assert set(draw(logits, range(200), temperature=100, **filters).tolist()) == {0, 300, VOCAB - 1}


@pytest.mark.parametrize("filters", [*FILTERS, {"temperature": 0}], ids=str)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_one_logit_that_is_not_finite_spoils_its_own_draw(draw, filters, value):
    logits = LOGITS.repeat(4, 1)
    logits[[0, 1, 2], [0, 333, VOCAB - 1]] = value
    assert draw(logits, [1] * 4, **filters).tolist() == [NOT_FINITE] * 3 + draw(LOGITS, [1], **filters).tolist()


def test_a_draw_depends_on_its_own_key_and_settings_alone(draw):
    mixed = draw(LOGITS, [5, 6, 7] * 4, temperature=[0, 2, 2] * 4, top_k=[0, 5, 0] * 4).tolist()
    alone = [
        draw(LOGITS, [5], temperature=0),
        draw(LOGITS, [6], temperature=2, top_k=5),
        draw(LOGITS, [7], temperature=2),
    ]
    assert mixed == [int(token) for token in alone] * 4
