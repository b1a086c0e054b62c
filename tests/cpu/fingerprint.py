"""A digest of what the kernels compute, to compare processes and machines by.

python -m tests.cpu.fingerprint [stand-in]
"""

import hashlib
import importlib
import sys

import numpy as np
import torch
from llvmlite import ir

from model.backends.cpu import instructions
from model.backends.cpu.emit import shuffle
from model.backends.step import Capacity
from model.networks.config import Config
from model.networks.gpt2 import GPT
from tests.steps import draws, page_table, step


def network():
    """Its weights are small multiples of a power of two, so the sums that prepare them are exact in any order."""
    result = GPT(Config(vocab_size=64, context=48, width=96, layers=1, heads=2)).eval().requires_grad_(False)
    for name, parameter in result.named_parameters():
        noise = np.frombuffer(hashlib.shake_128(name.encode()).digest(parameter.numel()), np.int8)
        parameter.copy_(torch.tensor(noise // 4 / (32 if parameter.ndim == 1 else 256)).view_as(parameter))
    return result


def fingerprint():
    from model.backends.cpu.backend import CpuBackend  # it fixes the instruction set

    table = page_table(1, 48)
    digest = hashlib.sha256()
    for weights in ("int16", "int12", "int8"):
        backend = CpuBackend(network(), Capacity(1, 48, 48, 3, 64), 2, weights)
        for rows in (1, 2, 3, 4, 5, 6, 7, 9, 14, 43):
            one = step(table, (0, 0, range(rows)), draw=draws(range(rows), top_k=20, top_p=0.9))
            logits = backend.forward(one)
            assert logits.isfinite().all()
            digest.update(logits.numpy().tobytes())
            digest.update(backend.draw(one).numpy().tobytes())
    return digest.hexdigest()


def stand_in_for_intrinsic(b, name, result, sums, weights, inputs):
    """vpdpbusd or vpdpwssd, in plain IR."""
    wide = ir.VectorType(result.element, weights.type.count)
    products = b.mul((b.zext if "busd" in name else b.sext)(weights, wide), b.sext(inputs, wide))
    group = wide.count // result.count
    for first in range(group):
        sums = b.add(sums, shuffle(b, products, range(first, wide.count, group)))
    return sums


if __name__ == "__main__":
    if sys.argv[1:] == ["stand-in"]:  # Zen 5's layouts and tiles, on any machine
        instructions.INSTRUCTIONS = instructions.AVX512_VNNI._replace(name="stand-in", winograd=True)
        importlib.import_module("model.backends.cpu.lines").call = stand_in_for_intrinsic
    print(fingerprint(), instructions.INSTRUCTIONS.name)
