import numpy as np
import pytest
import torch

from model.backends.step import NOT_FINITE
from model.networks.sampling import filtered
from tests.cuda.backends import TINY, build
from tests.steps import draws, random_network, step

VOCAB = 4200  # two of the sampler's blocks
LIKELY = [4199, 3, 4096, 4095, 700, 0]  # on both sides of their border


@pytest.fixture
def draw(device):
    """Draws from the given logits, one row for all keys or one each. The head's padding holds the highest."""
    picks = 4096 if device == "cuda" else 32
    backend, table = build(random_network(**TINY | {"vocab_size": VOCAB}), device, slots=1, rows=16, picks=picks)
    [graphs] = backend.graphs
    backend.buffers.logits[:, VOCAB:] = 1e9

    def draw(logits, keys, **filters):
        backend.buffers.logits[: len(keys), :VOCAB] = logits
        batch = step(table, (0, 0, [0]), picks=[0] * len(keys), draw=draws(keys, **filters))
        graphs.inputs.send(batch, fuse_draws=False)
        graphs.draw()
        return backend.buffers.drawn[: len(keys)].tolist()

    draw.logits = backend.buffers.logits
    draw.last_drawn = backend.buffers.last_drawn
    return draw


def logits_with(probabilities, rest=-torch.inf):
    """Near -100, as GPT-2's are."""
    logits = torch.full((VOCAB,), rest)
    logits[LIKELY[: len(probabilities)]] = torch.tensor(probabilities).log()
    return logits - 100


def random_keys(count):
    return np.random.default_rng(0).integers(-(2**63), 2**63, count)


SLOPE = [0.3, 0.25, 0.2, 0.12, 0.08, 0.05]


@pytest.mark.parametrize(
    ("probabilities", "filters", "kept"),
    [
        ([0.6, 0.3, 0.1], {"temperature": 1.0}, 3),
        ([0.4, 0.2, 0.2, 0.1, 0.1], {"temperature": 0.5, "top_k": 2}, 3),  # a tie is kept whole
        ([0.4, 0.2, 0.2, 0.1, 0.1], {"temperature": 1.0, "top_p": 0.5}, 3),
        (SLOPE, {"temperature": 1.0, "top_k": 3, "top_p": 0.7}, 2),  # of the whole mass, 0.7 would keep three
        (SLOPE, {"temperature": 1.0, "top_p": 0.7, "min_p": 0.45}, 3),  # min-p first would leave two
        (SLOPE, {"temperature": 2.0, "top_k": 50, "min_p": 0.6}, 4),  # more than there are finite logits
    ],
)
def test_support_and_distribution(draw, device, probabilities, filters, kept):
    logits = logits_with(probabilities)
    count = len(draw.logits)
    expected = filtered(logits, **filters).softmax(-1) * count
    seen = torch.tensor(draw(logits, random_keys(count), **filters)).bincount(minlength=VOCAB)
    assert set(seen.nonzero()[:, 0].tolist()) == set(expected.nonzero()[:, 0].tolist()) == set(LIKELY[:kept])
    assert ((seen - expected).abs() <= 3.5 * (expected * (1 - expected / count)).sqrt()).all()


@pytest.mark.parametrize("top_k", [2, 40, VOCAB - 1])
def test_top_k_keeps_exactly_k(draw, top_k):
    """At this temperature all kept tokens weigh the same, so two rows draw alike only if they keep the same ones."""
    logits = torch.randn(VOCAB, generator=torch.Generator().manual_seed(top_k)) * 3 - 100
    order = logits.argsort(descending=True)
    logits[order[top_k]] = logits[order[top_k - 1]].nextafter(torch.tensor(-torch.inf))  # the closest of races
    cut = logits.index_fill(0, order[top_k:], -torch.inf)
    keys = random_keys(4)
    assert draw(logits, keys, temperature=1e30, top_k=top_k) == draw(cut, keys, temperature=1e30)


@pytest.mark.parametrize(
    "filters",
    [
        {"typical_p": 0.9},
        {"typical_p": 1e-9},
        {"typical_p": 0.5, "top_k": 300},
        {"typical_p": 0.3, "top_p": 0.8},
        {"typical_p": 0.5, "top_p": 0},
        {"typical_p": 0.7, "min_p": 1},
        {"typical_p": 0.7, "top_k": 900, "top_p": 0.95, "min_p": 0.001},
    ],
)
def test_typical_p_keeps_the_tokens_that_its_plain_twin_keeps(draw, filters):
    logits = torch.randn(2, VOCAB, generator=torch.Generator().manual_seed(1)) * 2 - 100
    logits[:, ::7] = -torch.inf
    draw(logits, random_keys(2), temperature=0.8, **filters | {"typical_p": [filters["typical_p"], 1]})
    kept, bystander = draw.logits[:2, :VOCAB].cpu()
    assert torch.equal(kept.isfinite(), filtered(logits[0], 0.8, **filters).isfinite())
    assert torch.equal(bystander, logits[1])


def test_typical_p_follows_the_other_filters_and_applies_none_twice(draw):
    logits = logits_with([0.5, 0.14, 0.13, 0.12, 0.06, 0.05])
    keys = random_keys(12)
    filters = {"temperature": 1.5, "top_p": 0.85, "typical_p": 0.4}
    kept = filtered(logits, **filters)
    assert kept[LIKELY[0]] == -torch.inf  # too likely to be typical
    assert draw(logits, keys, **filters) == draw(kept, keys)
    assert draw(logits, keys[:1], **filters | {"temperature": 0}) == LIKELY[:1]


def test_settings_that_leave_only_the_likeliest(draw):
    logits = logits_with([0.2, 0.21, 0.19], rest=-8.0)
    for filters in ({"temperature": [0, 1e-3, 1e-6]}, {"top_k": 1}, {"top_p": [1e-9, 1e-9, 0]}, {"min_p": 1}):
        assert draw(logits, random_keys(3), **filters) == [LIKELY[1]] * 3, filters


def test_greedy_takes_the_lowest_id_of_a_tie(draw):
    assert draw(logits_with([0.3, 0.1, 0.3, 0.3]), random_keys(3), temperature=0) == [4095] * 3


def test_each_row_obeys_only_its_own_settings_and_key(draw):
    logits = torch.randn(4, VOCAB, generator=torch.Generator().manual_seed(0))
    keys = random_keys(4)
    filters = {"temperature": [0, 1, 1, 2], "top_k": [0, 5, 0, 0], "top_p": [1, 1, 0.5, 1]}
    together = draw(logits, keys, **filters)
    alone = [draw(logits[i], keys[i : i + 1], **{name: row[i] for name, row in filters.items()})[0] for i in range(4)]
    assert together == alone
    assert together[0] == logits[0].argmax()
    assert together[1] in logits[1].topk(5).indices


def test_all_64_bits_of_a_key_count(draw):
    assert len(set(draw(torch.zeros(VOCAB), [7, 8, 7 + 2**32, 7 + 2**62, 7 - 2**63]))) == 5


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from the interpreter's NumPy
@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_says_so_and_feeds_back_a_valid_id(draw, broken):
    """The next step looks the token up unchecked, and a kernel that never ended would take every request with it."""
    logits = logits_with([1.0]).repeat(5, 1)
    logits[[1, 2, 3], [1, 4097, 4000]] = broken
    logits[4] = broken
    filters = {"temperature": [1, 0, 1, 1, 1], "top_k": [0, 0, 0, 5, 5], "top_p": 0.9, "typical_p": [1, 1, 1, 1, 0.5]}
    assert draw(logits, random_keys(5), **filters) == [LIKELY[0]] + [NOT_FINITE] * 4
    assert 0 <= draw.last_drawn[0] < VOCAB


@pytest.mark.parametrize("top_k", [2, 40, 200])
def test_top_k_takes_two_more_passes_over_the_logits(draw, device, monkeypatch, top_k):
    if device == "cuda":
        pytest.skip("the interpreter counts the loads")
    from triton.runtime.interpreter import InterpreterBuilder

    load = InterpreterBuilder.create_masked_load
    sizes = []

    def counted_load(builder, pointers, *rest):
        sizes.append(pointers.data.size)
        return load(builder, pointers, *rest)

    def passes(**filters):
        sizes.clear()
        draw(logits, [1], **filters)
        return sizes.count(4096) / 2

    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", counted_load)
    logits = torch.randn(VOCAB, generator=torch.Generator().manual_seed(top_k)) * 3 - 100
    assert passes(top_k=top_k) - passes() == 2
