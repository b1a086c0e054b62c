"""The CPU kernels against the plain network, on random weights."""

import gc
import subprocess
import sys
import threading
import weakref

import pytest
import torch

from model.backends.cpu.backend import CpuBackend
from model.backends.cpu.quantise import random_signs
from model.backends.plain import PlainBackend
from model.backends.probe import mean_kl
from model.backends.step import NOT_FINITE, Capacity, pages_for
from tests.backends.overflow import assert_overflow_is_contained, network_with_a_bad_token
from tests.steps import draws, page_table, random_network, step

SMALL = {"vocab_size": 203, "context": 70, "width": 128, "layers": 2, "heads": 2}
FORMATS = ["int16", "int12", "int8"]


def build(weights="int12", threads=2, vocab=None, **changes):
    network = random_network(**SMALL | changes)
    config = network.config
    capacity = Capacity(3, 160, 160, 3 * pages_for(config.context), vocab or config.vocab_size)
    tokens = torch.randint(capacity.vocab_size, (config.context,)).tolist()
    return network, CpuBackend(network, capacity, threads, weights), page_table(3, config.context), tokens


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"activation": "gelu_erf"},
        {"activation": "relu"},
        {"bias": False},
        {"qkv_bias": False},
        {"tied_head": False},
        {"head_bias": True},
        {"eps": 0.1},
        {"scale_by_layer": True},
        {"scale_by_head_width": False, "heads": 16},
        {"mlp_width": 72},
        {"width": 36, "heads": 3},
        {"width": 384, "heads": 3},
        {"vocab_size": 5, "context": 3},
        *({"width": width, "heads": width // 64, "layers": 1} for width in (768, 1024, 1280, 1600)),
    ],
    ids=str,
)
def test_every_option_and_shape_matches_the_plain_network(changes):
    network, backend, table, tokens = build("int16", **changes)
    exact = network(torch.tensor([tokens]))[0]
    torch.testing.assert_close(backend.forward(step(table, (1, 0, tokens))), exact, atol=0.006, rtol=0)


@pytest.mark.parametrize(("weights", "limit"), [("int16", 1e-6), ("int12", 1e-5), ("int8", 2e-3)])
@pytest.mark.parametrize("piece", [1, 70])
def test_each_format_is_as_close_as_its_bits_allow(weights, limit, piece):
    network, backend, table, tokens = build(weights)
    steps = [step(table, (0, start, tokens[start : start + piece])) for start in range(0, 70, piece)]
    logits = torch.cat([backend.forward(one).clone() for one in steps])
    assert mean_kl(network(torch.tensor([tokens]))[0], logits) < limit


@pytest.mark.parametrize("weights", FORMATS)
def test_a_row_has_the_same_bits_however_it_is_batched(weights):
    _, backend, table, tokens = build(weights)
    whole = backend.forward(step(table, (0, 0, tokens))).clone()
    for size in (1, 2, 3, 5, 7, 8, 29):
        pieces = [backend.forward(step(table, (1, i, tokens[i : i + size]))).clone() for i in range(0, 70, size)]
        assert torch.equal(torch.cat(pieces), whole)
    crowd = step(table, (2, 0, tokens[::-1][:33]), (1, 0, tokens), (0, 0, [7]), picks=[102, 40, 103, 33])
    assert torch.equal(backend.forward(crowd)[[0, 1, 3]], whole[[69, 7, 0]])
    grouped = step(table, (2, 0, tokens[::-1]), (1, 0, tokens))  # enough rows for each thread to keep to its own
    assert torch.equal(backend.forward(grouped)[70:], whole)
    _, alone, _, _ = build(weights, threads=1)
    assert torch.equal(alone.forward(step(table, (0, 0, tokens))), whole)


@pytest.mark.parametrize("weights", FORMATS)
def test_what_earlier_steps_left_in_memory_changes_nothing(weights):
    _, backend, table, tokens = build(weights, width=36, heads=3, mlp_width=72)  # all three are padded
    clean = backend.forward(step(table, (0, 0, tokens[:21]))).clone()
    for name in ("cache", "residual", "activations", "packed", "scratch"):
        getattr(backend.buffers, name).view("uint8")[:] = 255  # as floats, NaN
    assert torch.equal(backend.forward(step(table, (0, 0, tokens[:21]))), clean)


@pytest.mark.parametrize("weights", FORMATS)
@pytest.mark.parametrize("activation", ["gelu_tanh", "gelu_erf", "relu"])
def test_a_row_that_is_not_finite_spoils_only_what_follows_it(weights, activation):
    network = network_with_a_bad_token(**SMALL, activation=activation)
    assert_overflow_is_contained(CpuBackend(network, Capacity(3, 16, 16, 15, 203), 2, weights), page_table(3, 70))


@pytest.mark.parametrize("weights", FORMATS)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    ("parameter", "index"),
    [
        ("h.0.attn.c_attn.bias", 5),  # a query
        ("h.0.attn.c_attn.weight", 128 + 5),  # a key
        ("h.1.attn.c_attn.weight", 256 + 5),  # a value
        ("h.1.mlp.c_fc.bias", 5),
        ("h.1.mlp.c_proj.bias", 5),
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value encountered")
def test_rounding_never_makes_a_number_out_of_what_is_not_one(weights, value, parameter, index):
    network = random_network(**SMALL, activation="relu")
    network.get_parameter(parameter)[index] = value
    backend = CpuBackend(network, Capacity(1, 8, 8, 5, 203), 1, weights)
    one = step(page_table(1, 70), (0, 0, [1, 2, 3]), draw=draws([1, 2, 3]))
    assert not backend.forward(one).isfinite().any()
    assert not backend.logprobs(one.picks).isfinite().any()
    assert backend.draw(one).tolist() == [NOT_FINITE] * 3


@pytest.mark.parametrize("plain", [False, True])
def test_a_copied_page_serves_another_sequence_and_outlives_a_rest(plain):
    network, backend, table, tokens = build()
    if plain:
        backend = PlainBackend(network, Capacity(3, 160, 160, table.size, 203), "cpu")
    assert len(backend.forward(step(table, (0, 0, tokens[:12]), picks=[]))) == 0
    backend.copy_page(int(table[0, 0]), int(table[1, 0]))
    backend.rest([page for page in range(table.size) if page != table[1, 0]])
    logits = backend.forward(step(table, (1, 12, tokens[12:20])))
    assert mean_kl(network(torch.tensor([tokens[:20]]))[0, 12:], logits) < (1e-9 if plain else 1e-5)


@pytest.mark.parametrize("weights", FORMATS)
def test_the_largest_sums_do_not_overflow(weights):
    """Weights that are parallel to the activations make the largest sum that there can be, however they are rotated."""
    network = random_network(**SMALL | {"width": 512, "layers": 1, "tied_head": False, "vocab_size": 204})
    signs = torch.tensor([1.0, -1.0]).repeat(256)
    network.wte.weight[:] = 1000 * signs
    network.ln_f.weight[:] = 1
    network.lm_head.weight[:] = torch.outer(signs[:204], signs)
    backend = CpuBackend(network, Capacity(1, 16, 16, 5, 204), 1, weights)
    logits = backend.forward(step(page_table(1, 70), (0, 0, range(16))))
    torch.testing.assert_close(logits, network(torch.arange(16)[None])[0], atol=0, rtol=0.002)
    assert logits.abs().min() > 500


@pytest.mark.parametrize("weights", FORMATS)
def test_the_highest_peaks_do_not_overflow(weights):
    """These weights and activations rotate into one peak a block, at the places that Winograd's product adds up."""
    network = random_network(**SMALL | {"width": 256, "layers": 1, "tied_head": False, "vocab_size": 204})
    flat = torch.from_numpy(random_signs(256))
    peak_at_2 = flat * torch.tensor([1.0, 1.0, -1.0, -1.0]).repeat(64)
    network.ln_f.bias[:] = 0
    network.wte.weight[:] = 1000 * torch.tensor([1.0, -1.0]).repeat(128)
    network.ln_f.weight[:] = flat * torch.tensor([1.0, -1.0]).repeat(128)
    network.lm_head.weight[:] = torch.outer(torch.tensor([1.0, -1.0, -1.0]).repeat(68), peak_at_2)
    backend = CpuBackend(network, Capacity(1, 16, 16, 5, 204), 1, weights)
    table = page_table(1, 70)
    together = backend.forward(step(table, (0, 0, range(4)))).clone()
    assert torch.equal(together[:1], backend.forward(step(table, (0, 0, [0]))))
    torch.testing.assert_close(together, network(torch.arange(4)[None])[0], atol=0.5, rtol=0)


@pytest.mark.parametrize("weights", FORMATS)
def test_even_attention_to_equal_values_over_a_long_context_does_not_overflow(weights):
    network = random_network(**SMALL | {"context": 2048, "layers": 1})
    network.wpe.weight[:] = 0
    backend = CpuBackend(network, Capacity(1, 2048, 2, 128, 203), 2, weights)
    first, last = backend.forward(step(page_table(1, 2048), (0, 0, [7] * 2048), picks=[0, 2047]))
    torch.testing.assert_close(last, first, atol=0.1 if weights == "int8" else 0.01, rtol=0)


def test_a_dropped_back_end_gives_back_its_threads_and_memory():
    before = set(threading.enumerate())
    _, backend, table, tokens = build(threads=3)
    backend.forward(step(table, (0, 0, tokens)))
    helpers = set(threading.enumerate()) - before
    mapping = weakref.ref(backend.cache_mapping)
    assert len(helpers) == 2
    gc.disable()  # it must not take a collection
    try:
        del backend
        for helper in helpers:
            helper.join(60)
        assert not any(helper.is_alive() for helper in helpers)
        assert mapping() is None
    finally:
        gc.enable()


def test_a_thread_can_go_on_using_a_back_end_after_the_main_thread_has_ended():
    script = """
import threading
from tests.cpu.test_kernels import build, step

_, backend, table, tokens = build()

def later():
    threading.main_thread().join()
    print(len(backend.forward(step(table, (0, 0, tokens)))))

threading.Thread(target=later).start()
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "70\n"


def test_every_fp16_value_in_the_embedding_is_read_exactly():
    network = random_network(**SMALL | {"vocab_size": 512, "tied_head": False})
    halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.float16).view(512, 128).float()
    network.wte.weight[:] = halves
    network.wpe.weight[:] = 0
    backend = CpuBackend(network, Capacity(8, 512, 1, 40, 512), 2)
    backend.forward_phases = backend.forward_phases[:1]
    every_token = step(page_table(8, 70), *((slot, 0, range(64 * slot, 64 * slot + 64)) for slot in range(8)), picks=[])
    backend.forward(every_token)
    found = backend.residuals(every_token)
    assert torch.equal(found[~halves.isnan()], halves[~halves.isnan()])
    assert found[halves.isnan()].isinf().all()


def test_padding_rows_are_left_out():
    network, backend, table, tokens = build("int16", vocab=190)
    logits = backend.forward(step(table, (0, 0, tokens[:4])))
    torch.testing.assert_close(logits, network(torch.tensor([tokens[:4]]))[0, :, :190], atol=0.006, rtol=0)
