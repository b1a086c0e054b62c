from importlib.util import find_spec

import pytest
import torch

from model import LLM

BACKENDS = {
    "cpu": {"device": "cpu"},
    "plain": {"device": "cpu", "plain": True},
    "cuda": {"device": "cuda", "max_batch": 3, "step_tokens": 16},  # in Triton's interpreter, unless there is a card
}


@pytest.fixture(scope="package")
def gpt2():
    with LLM("gpt2") as llm:
        yield llm


@pytest.fixture(scope="package")
def tiny(tiny_folder):
    with LLM(tiny_folder) as llm:
        yield llm


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Keywords for `LLM`."""
    if request.param == "cuda" and not find_spec("triton"):
        pytest.skip("needs Triton")
    return BACKENDS[request.param]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield
