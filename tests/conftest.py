import os
from importlib.util import find_spec

import httpx
import pytest
import torch
from hypothesis import settings

from app.commands.launch import launch

if find_spec("triton") and not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton, as transformers does

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def server():
    """The real gpt2 behind a real socket, with the default settings. Leave it as you found it."""
    with launch("gpt2") as launched:
        yield launched


@pytest.fixture(scope="session")
def http(server):
    with httpx.Client(base_url=server.url, timeout=120) as client:
        yield client


@pytest.fixture(scope="session")
def reference():
    """transformers' own GPT-2, in fp32."""
    from transformers import GPT2LMHeadModel

    return GPT2LMHeadModel.from_pretrained("openai-community/gpt2").eval().requires_grad_(False)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A quick random network with GPT-2's tokenizer and context, for tests in which the text does not matter."""
    from model.checkpoints import save_folder
    from model.tokenizers.tokenizer import read_vocabulary
    from tests.steps import random_network

    folder = tmp_path_factory.mktemp("models") / "tiny"
    save_folder(random_network(width=32, layers=2, heads=2), read_vocabulary("gpt2"), folder)
    return folder
