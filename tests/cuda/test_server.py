"""`gpt2-server serve` on the Triton kernels: on the card if there is one, and otherwise in the interpreter."""

import httpx
import pytest
import torch

from app.commands.launch import launch
from model.checkpoints import save_folder
from tests.steps import random_network

PROMPT = list(range(3, 21))  # it reaches into a second page


def test_the_server_answers_from_the_triton_kernels(device, tmp_path):
    network = random_network(vocab_size=60, context=32, width=32, layers=1, heads=1)
    save_folder(network, None, tmp_path / "tiny")
    flags = ["--device=cuda", "--max-batch=2", "--step-tokens=16", "--workers=1"]
    with launch(str(tmp_path / "tiny"), *flags) as server, httpx.Client(base_url=server.url, timeout=60) as http:
        assert "Triton on" in server.log.read_text()
        body = {"prompt": PROMPT, "max_tokens": 3, "temperature": 0}
        tokens = http.post("/generate", json=body).json()["token_ids"]
        scored = http.post("/generate", json=body | {"logprobs": 0}).json()

    exact = network(torch.tensor([PROMPT + tokens[:-1]]))[0, -3:].log_softmax(1)
    assert tokens == scored["token_ids"] == exact.argmax(1).tolist()
    assert [entry["logprob"] for entry in scored["logprobs"]] == pytest.approx(exact.amax(1).tolist(), abs=0.01)
