"""Every instruction set computes the same bits. Numba fixes its target at import, so each has a process."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest
from llvmlite import binding

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="compares x86 targets")

HOST = binding.get_host_cpu_features()
SCRIPT = """
import hashlib
from model.backends.cpu import tiles
{patch}
from model.backends.cpu.backend import CpuBackend
from model.backends.step import Capacity
from tests.steps import draws, page_table, random_network, step

network = random_network(vocab_size=99, context=32, width=96, layers=1, heads=2)
table, digest = page_table(1, 32), hashlib.sha256()
for weights in ("int16", "int12", "int8"):
    backend = CpuBackend(network, Capacity(1, 32, 32, 2, 99), 2, weights)
    for rows in (1, 2, 3, 4, 5, 6, 7, 9, 29):
        one = step(table, (0, 0, range(rows)), draw=draws(range(rows), top_k=20, top_p=0.9))
        digest.update(backend.forward(one).numpy().tobytes())
        digest.update(backend.draw(one).numpy().tobytes())
print(tiles.INSTRUCTIONS, digest.hexdigest())
"""
# Without the hardware, AVX-512's tiles and layout run with the portable multiplication in place of one instruction.
AS_AVX512 = """
source = open(tiles.__file__).read().replace('"+avx512bw" in _FEATURES', "True")
exec(source.replace('"llvm.x86.avx512.pmaddw.d.512"', '""'), vars(tiles))
"""
COMPILE_ONLY = """
from numba import njit, types
from model.backends.cpu.tiles import multiply_stored

@njit((types.int64, types.float32[::1], types.int16[::1], types.uint8[::1]), _nrt=False)
def tile(rows, out, x, block):
    multiply_stored(rows, 12, 128, out, x, out, block)

print(tile.inspect_asm(tile.signatures[0]))
"""


def start(script, cache, features=None):
    env = os.environ | {"NUMBA_CACHE_DIR": str(cache)} if cache else os.environ
    if features:
        env = env | {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    root = Path(__file__).parents[2]
    return subprocess.Popen([sys.executable, "-c", script], env=env, cwd=root, stdout=subprocess.PIPE, text=True)


@pytest.mark.skipif(not HOST.get("avx2"), reason="needs AVX2")
def test_avx512_avx2_and_the_portable_path_give_the_same_logits_and_tokens(tmp_path):
    plain = SCRIPT.format(patch="")
    if HOST.get("avx512bw"):
        runs = [start(plain, None), start(plain, tmp_path / "avx2", "+avx2,+fma,+f16c")]
    else:
        runs = [start(SCRIPT.format(patch=AS_AVX512), tmp_path / "avx512"), start(plain, None)]
    runs.append(start(plain, tmp_path / "portable", "+avx,+fma,+f16c"))
    names, digests = zip(*(run.communicate()[0].split() for run in runs), strict=True)
    assert names == ("AVX-512", "AVX2", "portable")
    assert len(set(digests)) == 1


def test_the_avx512_tile_compiles_to_its_pair_multiplying_instruction(tmp_path):
    assembly, _ = start(COMPILE_ONLY, tmp_path, "+avx512f,+avx512bw,+avx512vl,+avx512vnni,+fma,+f16c").communicate()
    assert any("zmm" in line and ("vpdpwssd" in line or "vpmaddwd" in line) for line in assembly.splitlines())
