"""Builds a back end for a card that is not there, and prints each kernel that it would launch as a line of JSON.

    python -m tests.cuda.compile_for 'NVIDIA H100' 90 '{"width": 768}' 16 2048    # card, sm, shape, buckets

Only the driver is replaced, so Triton specialises each kernel on the very arguments that a real launch has.
"""

import json
import sys
from types import SimpleNamespace
from unittest.mock import patch

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from model.backends.cuda.card import Card
from model.backends.cuda.tilings import find_table
from model.networks.config import Config
from model.networks.gpt2 import GPT
from tests.cuda.backends import build


def main(name, sm, shape, *buckets):
    target, kernels, run = GPUTarget("cuda", int(sm), 32), {}, JITFunction.run
    driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )

    def compile_only(function, *arguments, **options):
        kernel = run(function, *arguments, **options | {"warmup": True})
        kernels[kernel.hash] = kernel

    with torch.device("meta"):
        network = GPT(Config(**json.loads(shape), layers=1))
    with (
        patch.object(JITFunction, "run", compile_only),
        patch("model.backends.cuda.backend.select_card", return_value=Card(name, divmod(int(sm), 10))),
    ):
        backend, _ = build(network.to_empty(device="cpu"), "cpu", slots=256, rows=2048, picks=256, pages=1)
        for plan in backend.plans:
            if str(plan.rows) in buckets:
                backend.record(plan, find_table(backend.card))()
    for kernel in kernels.values():
        ptx = kernel.asm["ptx"]
        facts = {"name": kernel.name, "shared": kernel.metadata.shared, "launch_pdl": kernel.metadata.launch_pdl}
        facts["loops"] = "scf.for" in kernel.asm["ttir"]
        print(json.dumps(facts | {"waits": "griddepcontrol.wait" in ptx, "pipelined": "cp.async" in ptx}))


if __name__ == "__main__":
    main(*sys.argv[1:])
