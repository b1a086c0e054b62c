"""Which device and back end serve. The card here is a stand-in that fails in the ways that real ones do."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest
import torch

from model.backends import choose, devices
from model.backends.choose import open_backend
from model.backends.plain import PlainBackend
from model.backends.probe import logits_in_pieces, mean_kl
from model.backends.step import Capacity
from model.errors import UserError
from tests.backends.kernels import KERNELS, needs_triton
from tests.steps import random_network

SHAPE = {"vocab_size": 65, "context": 20, "width": 32, "layers": 1, "heads": 2}
NO_CODE = "CUDA error: no kernel image is available for execution on the device"
FAULT = "CUDA error: an illegal memory access was encountered"
ADVICE = "\nCUDA kernel errors might be asynchronously reported at some other API call."


def sizing(device, plain, free_bytes):
    return Capacity(slots=2, rows=8 if plain else 16, picks=8, pages=2, vocab_size=65)


def open_on(device, network=None, plain=False):
    return open_backend(network or random_network(**SHAPE), sizing, device, plain, 1, "int12")


class Card:
    error = None  # what every operation raises
    kernels_error = None
    kernels_ruin_it = False
    plain_error = None


@pytest.fixture
def card(monkeypatch):
    card = Card()
    build_kernels = choose._build_kernels

    def try_operation(_):
        if card.error:
            raise card.error

    def kernels(network, capacity, device, *rest):
        if device == "cpu":
            return build_kernels(network, capacity, device, *rest)
        if card.kernels_ruin_it:
            card.error = card.kernels_error
        raise card.kernels_error

    def plain(network, capacity, device):
        if device != "cpu" and card.plain_error:
            raise card.plain_error
        return PlainBackend(network, capacity, "cpu")

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.backends.mps, "is_built", lambda: True)
    monkeypatch.setattr(devices, "try_operation", try_operation)
    monkeypatch.setattr(devices, "has_gpu_driver", lambda: True)
    monkeypatch.setattr(choose, "free_bytes_on", lambda _: 10**9)
    monkeypatch.setattr(choose, "_build_kernels", kernels)
    monkeypatch.setattr(choose, "PlainBackend", plain)
    monkeypatch.setattr(choose, "_fatal_errors", [])
    return card


@pytest.mark.parametrize(
    ("faults", "cause"),
    [
        ({"error": RuntimeError(NO_CODE + ADVICE)}, NO_CODE),
        ({"error": torch.OutOfMemoryError()}, "no memory free"),
        ({"kernels_error": RuntimeError(FAULT + ADVICE), "kernels_ruin_it": True}, FAULT),
        (
            {"kernels_error": UserError("Too old."), "plain_error": RuntimeError("CUBLAS_STATUS_ARCH_MISMATCH")},
            "CUBLAS",
        ),
    ],
    ids=["no code for it", "full", "ruined by a kernel", "plain fails too"],
)
def test_a_card_that_cannot_be_used_gives_way_to_the_cpu_or_to_one_sentence(card, caplog, faults, cause):
    vars(card).update(faults)
    opened = open_on("auto")
    assert (opened.device, type(opened.backend).__name__) == ("cpu", "CpuBackend")
    assert "The CPU will be used" in caplog.messages[-1]
    assert cause in caplog.messages[-1]

    vars(card).update({"error": None} | faults)
    with pytest.raises(UserError, match=cause) as refusal:
        open_on("cuda")
    assert str(refusal.value).endswith('use `device="cpu"`.')
    assert ". " not in str(refusal.value)
    assert "\n" not in str(refusal.value)


def test_a_card_that_the_kernels_do_not_cover_gets_the_plain_back_end_with_its_own_sizes(card, caplog):
    card.kernels_error = UserError("The Tesla T4 is sm_75.")
    backend, capacity, device = open_on("auto")
    assert (type(backend), capacity.rows, device) == (PlainBackend, 8, "cuda")
    assert "sm_75" in caplog.text


def test_mps_gets_the_plain_back_end_without_a_warning(card, caplog):
    backend, _, device = open_on("mps")
    assert (type(backend), device, caplog.text) == (PlainBackend, "mps", "")


def test_running_out_of_memory_is_no_reason_to_serve_slowly(card):
    card.kernels_error = torch.OutOfMemoryError()
    with pytest.raises(UserError, match="lower `cache_tokens`"):
        open_on("auto")


@pytest.mark.parametrize("has_driver", [True, False])
def test_a_build_without_cuda_is_mentioned_only_beside_a_driver(monkeypatch, caplog, has_driver):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(devices, "has_gpu_driver", lambda: has_driver)
    assert devices.resolve_device("auto") == "cpu"
    assert ("built without CUDA" in caplog.text) == has_driver


@needs_triton
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from the interpreter's NumPy
def test_kernels_that_disagree_give_way_to_the_plain_back_end(caplog):
    network = random_network(**SHAPE)
    network.h[0].mlp.c_fc.bias[0] = 1e6  # a GELU's output cannot be rebalanced
    network.h[0].mlp.c_proj.weight[:, 0] *= 1e-6
    assert type(open_on("cuda", network).backend) is PlainBackend
    assert "differ from plain PyTorch" in caplog.text


@pytest.mark.parametrize("kernels", [*KERNELS, None])
def test_a_network_in_training_is_neither_changed_nor_kept(device, kernels):
    network = random_network(**SHAPE, dropout=0.5)
    exact = network(torch.tensor([[1, 2, 3]]))[0]
    network.to(device).train().requires_grad_(True).compute_with(torch.bfloat16)
    network.h[0].register_forward_hook(lambda *_: pytest.fail("the caller's hook was called"))
    before = deepcopy(network.state_dict())
    generator_state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        backend = open_on(kernels or "cpu", network, plain=not kernels).backend
    assert isinstance(backend, PlainBackend) == (not kernels)
    assert network.training
    assert torch.equal(torch.get_rng_state(), generator_state)
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)

    storages = [weakref.ref(parameter.untyped_storage()) for parameter in network.parameters()]
    for parameter in network.parameters():
        parameter.detach().zero_()  # training goes on
    del network, parameter
    gc.collect()
    assert not any(storage() is not None for storage in storages)
    with ThreadPoolExecutor(1) as pool:
        assert mean_kl(exact, pool.submit(logits_in_pieces, backend, [1, 2, 3], 8, 20).result()) < 5e-5
