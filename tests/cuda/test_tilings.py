"""Which card gets which tilings, and the tuner that finds them."""

import re

import pytest
import torch
import triton
from triton.runtime.errors import OutOfResources

from model.backends.cuda import tune
from model.backends.cuda.backend import CudaBackend
from model.backends.cuda.card import Card, identify_card
from model.backends.cuda.tilings import Product, Tiling, default_tiling, find_table, saved_path, tiling_for, write_table
from model.backends.step import padded_vocab
from model.errors import UserError
from model.networks.config import SIZES, Config
from tests.cuda.backends import TINY, build, capacity_for
from tests.steps import random_network, step

H100 = Card("NVIDIA H100 80GB HBM3", (9, 0))
L4 = Card("NVIDIA L4", (8, 9))


def shared_kb(tiling):
    """Every stage's fp16 operands, which is the most that the compiler keeps."""
    return tiling.stages * (tiling.block_m + tiling.block_n) * tiling.block_k * 2 / 1024


@pytest.mark.parametrize("size", SIZES)
def test_every_product_of_the_real_sizes_has_a_tiling_that_fits(size):
    config = Config.of_size(size)
    table = find_table(H100)
    width = config.width
    vocab = padded_vocab(config.vocab_size)
    matrices = (3 * width, width), (width, width), (4 * width, width), (width, 4 * width)
    products = [Product(2**power, *matrix) for power in range(4, 12) for matrix in matrices]
    for product in products + [Product(2**power, vocab, width) for power in range(4, 9)]:
        assert shared_kb(table[product]) <= 227
        assert shared_kb(default_tiling(product, L4)) <= 99


def test_shipped_tilings_go_by_capability_and_not_by_name():
    assert find_table(Card("NVIDIA H200", (9, 0))) == find_table(H100) != {}
    assert find_table(Card("NVIDIA B200", (10, 0))) == {}


def test_a_saved_table_comes_first_on_its_own_card_only():
    product = Product(64, 768, 768)
    mine = Tiling(32, 32, 32, 2, 2)
    shipped = find_table(H100)
    write_table(saved_path(H100), {product: mine})
    assert find_table(H100) == shipped | {product: mine}
    assert tiling_for(Product(40, 768, 768), H100, find_table(H100)) == mine
    assert tiling_for(product, L4, find_table(L4)) == default_tiling(product, L4)


@pytest.mark.parametrize("content", ["", "{}", '{"rows": [[16, 768]]}'])
def test_a_damaged_table_is_named(content):
    write_table(saved_path(L4), {})
    saved_path(L4).write_text(content)
    with pytest.raises(UserError, match=r"nvidia-l4\.json"):
        find_table(L4)


def test_a_card_before_sm_80_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    with triton.knobs.runtime.scope(), pytest.raises(UserError, match="Tesla T4 is sm_75"):
        triton.knobs.runtime.interpret = False
        identify_card(torch.device("cuda"))


@pytest.mark.parametrize("tiling", [Tiling(64, 16, 32, 4, 3), Tiling(16, 64, 16, 2, 2)])
def test_a_saved_tiling_is_used_and_gives_the_same_logits(device, tiling):
    network = random_network(**TINY | {"width": 48, "mlp_width": 80})
    tokens = list(range(19))
    matrices = (144, 48), (48, 48), (80, 48), (48, 80), (256, 48)
    write_table(saved_path(identify_card(torch.device(device))), {Product(32, *matrix): tiling for matrix in matrices})
    backend, table = build(network, device, slots=1)
    assert "tuned" in backend.description
    logits = backend.forward(step(table, (0, 0, tokens))).cpu()
    torch.testing.assert_close(logits, network(torch.tensor([tokens]))[0], rtol=0, atol=0.01)


def test_the_tuner_takes_the_fastest_tiling_that_fits_and_changes_no_bit(device, monkeypatch):
    good, inexact, too_large = (Tiling(16, 256, 256, 4, stages) for stages in (2, 3, 4))
    backend, _ = build(random_network(**TINY), device, slots=1, rows=16)
    [graphs] = backend.graphs
    product = Product(16, 96, 32)
    backend.forward(tune.typical_step(16, TINY["context"]))
    exact = backend.buffers.logits.clone()

    def record(_, table):
        tiling = table[product]
        if tiling == too_large:
            raise OutOfResources(2, 1, "shared memory")

        def replay():
            backend.buffers.logits.copy_(exact + 1e-5 * (tiling == inexact))
            return {inexact: 1, good: 2}.get(tiling, 3)

        return graphs._replace(forward=replay)

    monkeypatch.setattr(backend, "record", record)
    monkeypatch.setattr(tune, "candidates", lambda *_: [too_large, inexact, good])
    monkeypatch.setattr(tune, "seconds_for", lambda replay: replay())
    table = {}
    tune.tune_bucket(backend, graphs.inputs, table, lambda: None)
    assert table[product] == good
    assert len(table) == 5


def test_tuning_saves_a_table_that_the_back_end_finds(device, monkeypatch, capsys):
    monkeypatch.setattr(Config, "of_size", lambda _: Config(**TINY | {"heads": 1}))
    monkeypatch.setattr(tune, "candidates", lambda *_: [])
    monkeypatch.setattr(tune, "ROWS", 16)
    if device == "cpu":
        monkeypatch.setattr(tune, "seconds_for", lambda _: 1)
    path = tune.tune(["tiny"], device)
    assert re.search(r"0/4.*4/4", capsys.readouterr().err)
    network = random_network(**TINY)
    backend = CudaBackend(network, capacity_for(network)[0], device)
    assert path == saved_path(backend.card)
    assert "tuned" in backend.description
