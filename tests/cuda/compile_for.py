"""Builds a back end for a card that is not there, and prints each kernel that it would launch as a line of JSON.

    python -m tests.cuda.compile_for 90 '{"width": 768}' 16 2048    # sm, shape, buckets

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
from model.networks.config import Config
from model.networks.gpt2 import GPT
from tests.cuda.backends import build
from tests.cuda.ptx import WAIT, actions_before_wait


def compile_kernels(sm, shape, buckets):
    target = GPUTarget("cuda", sm, 32)
    driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    kernels = {}
    run = JITFunction.run

    def compile_only(function, *arguments, **options):
        kernel = run(function, *arguments, **options | {"warmup": True})
        kernels[kernel.hash] = kernel

    with torch.device("meta"):
        network = GPT(Config(**shape, layers=1))
    with (
        patch.object(JITFunction, "run", compile_only),
        patch("model.backends.cuda.backend.identify_card", return_value=Card(f"sm_{sm}", divmod(sm, 10))),
    ):
        backend, _ = build(network.to_empty(device="cpu"), "cpu", slots=256, rows=2048, picks=256, pages=1)
        for graphs in backend.graphs:
            if graphs.inputs.rows in buckets:
                graphs.forward()
                graphs.draw()
    return kernels.values()


def facts_about(kernel):
    ptx = kernel.asm["ptx"]
    parameters = [name for name, kind in kernel.src.signature.items() if kind != "constexpr"]
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "launch_pdl": kernel.metadata.launch_pdl,
        "loops": "scf.for" in kernel.asm["ttir"],
        "pipelined": "cp.async" in ptx,
        "waits": WAIT in ptx,
        "before_wait": sorted(actions_before_wait(ptx, parameters)) if WAIT in ptx else [],
    }


if __name__ == "__main__":
    sm, shape, *buckets = map(json.loads, sys.argv[1:])
    for kernel in compile_kernels(sm, shape, buckets):
        print(json.dumps(facts_about(kernel)))
