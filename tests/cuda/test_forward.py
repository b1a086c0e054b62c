import gc
import weakref

import numpy as np
import pytest
import torch

from model.backends.cuda.backend import CudaBackend
from model.backends.plain import PlainBackend
from model.backends.step import LAST_DRAWN, PAGE, pages_for
from model.errors import UserError
from model.networks.config import SIZES, Config
from model.networks.gpt2 import GPT
from tests.backends.overflow import assert_overflow_is_contained, network_with_a_bad_token
from tests.cuda.backends import TINY, build, capacity_for
from tests.steps import draws, random_network, step


def text(length, seed=0):
    return np.random.default_rng(seed).integers(TINY["vocab_size"], size=length).tolist()


def run(backend, table, *chunks, **options):
    return backend.forward(step(table, *chunks, **options)).to("cpu", copy=True)


def assert_near(logits, expected):
    """Within the rounding of fp16 operands."""
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-2 * float(expected.std()))


def assert_matches_network(network, device, length=5, **limits):
    backend, table = build(network, device, **{"slots": 1, "rows": length} | limits)
    tokens = text(length)
    expected = network(torch.tensor([tokens]))[0, :, : limits.get("vocab_size")]
    assert_near(run(backend, table, (0, 0, tokens)), expected)


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "relu", "bias": False},
        {"activation": "gelu_erf", "qkv_bias": False},
        {"eps": 0.1, "tied_head": False},
        {"head_bias": True},
        {"scale_by_head_width": False},
        {"scale_by_layer": True, "layers": 2},
        {"width": 32, "heads": 4, "mlp_width": 40},
        {"width": 48, "heads": 2},
        {"width": 50, "heads": 2, "mlp_width": 77},
        {"width": 128, "heads": 1, "vocab_size": 300},
        {"width": 384, "heads": 4},
    ],
    ids=str,
)
def test_options_and_odd_shapes(device, options):
    assert_matches_network(random_network(**TINY | options), device)


@pytest.mark.parametrize("activation", ["gelu_tanh", "gelu_erf"])
def test_each_gelu_is_the_one_asked_for(device, activation):
    """They differ by less than the other tests allow, except around -2.7, where they are 5% apart."""
    network = random_network(**TINY, activation=activation)
    mlp = network.h[0].mlp
    mlp.c_fc.weight *= 0.01
    mlp.c_fc.bias.fill_(-2.7)
    mlp.c_proj.weight *= 50
    assert_matches_network(network, device)


@pytest.mark.parametrize("size", ["gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"])
def test_real_widths(device, size):
    width, _, heads = SIZES[size]
    assert_matches_network(random_network(**TINY | {"width": width, "heads": heads}), device, length=3, slots=1)


def test_padding_rows_of_the_head_are_left_out(device):
    network = random_network(**TINY | {"vocab_size": 50304})
    assert_matches_network(network, device, length=2, vocab_size=50257)


def test_a_mixed_batch_matches_the_plain_back_end(device):
    network = random_network(**TINY | {"layers": 2})
    capacity, table = capacity_for(network)
    fast = CudaBackend(network, capacity, device)
    plain = PlainBackend(network, capacity, "cpu")
    for chunks, picks in [
        ([(2, 0, text(18)), (0, 0, text(3, 1))], [20, 17, 4]),
        ([(0, 3, [7]), (2, 18, [9]), (1, 0, text(4, 2))], [1, 0, 5]),
    ]:
        assert_near(run(fast, table, *chunks, picks=picks), run(plain, table, *chunks, picks=picks))


def test_chunks_and_neighbours_change_no_bit(device):
    """The text fills a context that ends inside a page, and spans two blocks of keys."""
    network = random_network(**TINY)
    tokens = text(TINY["context"])
    backend, table = build(network, device, rows=100)
    whole = run(backend, table, (0, 0, tokens))
    assert_near(whole, network(torch.tensor([tokens]))[0])

    parts = []
    start = 0
    for length, neighbours in [(1, 0), (21, 3), (39, 17), (5, 1), (33, 0), (1, 6)]:
        chunks = (2, 0, text(neighbours, start)), (1, start, tokens[start : start + length])
        parts.append(run(backend, table, *chunks)[neighbours:])
        start += length
    assert torch.equal(torch.cat(parts), whole)


def test_steps_without_picks_fill_the_cache(device):
    """Nothing waits between these steps, so on a card the host runs ahead of its own copies."""
    network = random_network(**TINY)
    tokens = text(6)
    backend, table = build(network, device)
    expected = run(backend, table, (0, 0, tokens))[-1:]
    if device == "cuda":
        torch.cuda._sleep(10**8)
    for position, token in enumerate(tokens[:-1]):
        assert backend.forward(step(table, (1, position, [token]), picks=[])).shape == (0, TINY["vocab_size"])
    assert torch.equal(run(backend, table, (1, 5, tokens[-1:])), expected)


def test_the_most_tiles_and_more_picks_than_rows(device):
    network = random_network(**TINY)
    tokens = text(17)
    backend, table = build(network, device, slots=3, rows=19, picks=40)
    logits = run(backend, table, (0, 0, tokens[:1]), (1, 0, tokens[:1]), (2, 0, tokens), picks=[18, 0] * 20)
    assert_near(logits, network(torch.tensor([tokens]))[0, [16, 0] * 20])


def test_nan_in_unused_memory_changes_nothing(device):
    backend, table = build(random_network(**TINY | {"width": 48}), device)
    results = []
    for filling in (0, torch.nan):
        for tensor in vars(backend.buffers).values():
            if tensor.is_floating_point():
                tensor.fill_(filling)
        results.append(run(backend, table, (1, 0, text(3))))
    assert torch.equal(*results)


def test_last_drawn_stands_for_each_slots_own_token(device):
    backend, table = build(random_network(**TINY), device)
    for slots, wanted in [((2, 0), (11, 22)), ((1,), (33,))]:  # slots 2 and 0 sit the second step out
        first = step(table, *[(slot, 0, [5]) for slot in slots], draw=draws([1] * len(slots)))
        backend.forward(first)[range(len(slots)), wanted] += 1000
        assert backend.draw(first).tolist() == list(wanted)
    unseen = run(backend, table, (0, 1, [LAST_DRAWN]), (1, 1, [LAST_DRAWN]), (2, 1, [LAST_DRAWN]))
    assert torch.equal(unseen, run(backend, table, (0, 1, [22]), (1, 1, [33]), (2, 1, [11])))


def test_a_copied_page_continues_the_sequence(device):
    backend, table = build(random_network(**TINY | {"layers": 2}), device)
    tokens = text(7)
    expected = run(backend, table, (0, 0, tokens))[-1:]
    backend.copy_page(int(table[0, 0]), int(table[1, 0]))
    assert torch.equal(run(backend, table, (1, 6, tokens[-1:])), expected)


def test_cache_offsets_past_int32(device):
    """The cache is over 4 GB, of which the CPU touches only one page."""
    network = random_network(**TINY)
    far = 2**31 // (PAGE * 2 * TINY["width"]) + 1
    backend, _ = build(network, device, slots=1, rows=3, pages=far + 1)
    table = np.full((1, pages_for(TINY["context"])), far, np.int32)
    tokens = text(3)
    assert_near(run(backend, table, (0, 0, tokens)), network(torch.tensor([tokens]))[0])
    assert backend.buffers.cache[0, far, :3].any()


def test_the_network_is_neither_changed_nor_kept(device):
    network = random_network(**TINY, bias=False)
    tokens = text(3)
    c_fc = network.h[0].mlp.c_fc
    c_fc.weight.data = c_fc.weight.T.contiguous().T  # as a loader leaves it
    before = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    expected = network(torch.tensor([tokens]))[0]
    backend, table = build(network, device)
    torch.testing.assert_close(dict(network.state_dict()), before, rtol=0, atol=0)

    storages = [weakref.ref(parameter.untyped_storage()) for parameter in network.parameters()]
    del network, c_fc
    gc.collect()
    assert not any(storage() is not None for storage in storages)
    assert backend.network.lm_head.weight is backend.network.wte.weight
    assert_near(run(backend, table, (0, 0, tokens)), expected)


@pytest.mark.parametrize(
    ("shape", "message"),
    [({"width": 256, "heads": 1}, "up to 128 wide, not 256"), ({"vocab_size": 3_000_000}, "2\\*\\*31")],
)
def test_shapes_that_are_not_covered(device, shape, message):
    with torch.device("meta"):
        network = GPT(Config(**shape))
    with pytest.raises(UserError, match=message):
        build(network, device)


def test_one_graph_draws_what_two_draw(device):
    backend, table = build(random_network(**TINY), device)
    batch = step(table, (2, 0, text(3)), (0, 0, text(2, 1)), picks=[2, 4, 0], draw=draws([1, 2], top_p=0.9))
    fused = backend.forward_and_draw(batch).tolist()
    assert backend.buffers.last_drawn.tolist() == [fused[1], 0, fused[0]]
    backend.buffers.last_drawn.zero_()
    backend.forward(batch)
    assert not backend.buffers.last_drawn.any()  # the sampler in that graph has drawn nothing
    assert backend.draw(batch).tolist() == fused


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from the interpreter's NumPy
@pytest.mark.parametrize("layers", [1, 2])
def test_a_row_that_is_not_finite_spoils_only_what_follows_it(device, layers):
    network = network_with_a_bad_token(**TINY | {"layers": layers})
    assert_overflow_is_contained(*build(network, device))
