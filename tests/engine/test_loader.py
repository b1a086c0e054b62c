"""Sizing, and the choice of a back end."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from model.backends.cpu.backend import CpuBackend
from model.backends.plain import PlainBackend
from model.backends.step import Capacity
from model.checkpoints import open_checkpoint
from model.engine.config import DEFAULT_SIZES, PLAIN_SIZES, EngineConfig
from model.engine.loader import open_engine, plan_capacity
from model.errors import UserError
from tests.steps import random_network


@pytest.fixture(scope="module")
def gpt2():
    return open_checkpoint("gpt2")


def test_the_cache_takes_what_the_settings_need_and_no_more_than_half_of_what_is_free(gpt2):
    assert plan_capacity(EngineConfig(), gpt2, "cuda", 80 * 10**9) == Capacity(256, 2048, 256, 256 * 64, 50257)
    assert plan_capacity(EngineConfig(max_batch=2), gpt2, "cuda", 80 * 10**9).pages == 2 * 64
    half = (10**9 - 2 * 124_439_808) // 2
    assert plan_capacity(EngineConfig(), gpt2, "cpu", 10**9).pages == half // 460_864
    assert plan_capacity(EngineConfig(weights="int8"), gpt2, "cpu", 10**9).pages == half // 313_408


@pytest.mark.parametrize(
    ("settings", "free", "message"),
    [
        ({}, 2 * 10**8, "need 0.3 GB, and 0.2 GB are free"),
        ({"cache_tokens": 10**6}, 10**10, "lower `cache_tokens`"),
        ({"cache_tokens": 100}, 10**10, "context of 1024"),
        ({"max_batch": 8, "step_tokens": 4}, 10**10, "step_tokens=4"),
    ],
)
def test_what_cannot_fit_is_explained(gpt2, settings, free, message):
    with pytest.raises(UserError, match=message):
        plan_capacity(EngineConfig(**settings), gpt2, "cpu", free)


def test_kernels_that_cannot_be_used_give_way_to_the_plain_back_end_with_its_own_sizes(gpt2, caplog):
    network = random_network(vocab_size=50, context=16, width=32, layers=1, heads=2)

    def opened():
        with ThreadPoolExecutor(1) as engine_thread:
            checkpoint = replace(gpt2, network=network, vocab_size=50, end_ids=())
            engine = engine_thread.submit(open_engine, checkpoint, EngineConfig(device="cpu")).result()
        return type(engine.backend), engine.scheduler.capacity.rows

    assert opened() == (CpuBackend, DEFAULT_SIZES["cpu"].step_tokens)
    network.h[0].attn.c_attn.weight *= 1e9  # beyond fp16
    assert opened() == (PlainBackend, PLAIN_SIZES["cpu"].step_tokens)
    assert "too large for 16-bit numbers" in caplog.text
