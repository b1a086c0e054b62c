"""Every instruction set computes the same bits. Numba fixes its target at import, so each has a process."""

import json
import os
import platform
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from llvmlite import binding

from model.backends.cpu.instructions import INSTRUCTIONS, choose
from tests.cpu.fingerprint import fingerprint


def run_module(*arguments, **variables):
    command = [sys.executable, "-m", *arguments]
    return subprocess.check_output(command, env=os.environ | variables, cwd=Path(__file__).parents[2], text=True)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compares x86 targets")
def test_every_x86_instruction_set_gives_the_same_logits_and_tokens(tmp_path):
    host = binding.get_host_cpu_features()
    features = {"SSE2": "sse2", "AVX2": "avx2", "AVX-VNNI": "avxvnni", "AVX-512": "avx512bw"}  # none with F16C
    names = [name for name, feature in features.items() if host.get(feature) and name != INSTRUCTIONS.name]
    names += [] if INSTRUCTIONS.winograd else ["stand-in"]

    def run(name):
        variables = {"NUMBA_CACHE_DIR": str(tmp_path / name)}
        if name in features:
            variables |= {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+" + features[name]}
        return run_module("tests.cpu.fingerprint", name, **variables).split()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, names)) == [[fingerprint(), name] for name in names]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="is about x86")
@pytest.mark.parametrize("variables", [{"NUMBA_ENABLE_AVX": "0"}, {"NUMBA_CPU_NAME": "generic"}], ids=str)
def test_features_that_numba_is_told_to_leave_alone_are_not_used(variables):
    script = "from model.backends.cpu.instructions import INSTRUCTIONS; print(INSTRUCTIONS.name)"
    assert subprocess.check_output([sys.executable, "-c", script], env=os.environ | variables, text=True) == "SSE2\n"


@pytest.mark.parametrize(
    ("target", "name"),
    [
        (("arm64-apple-darwin24.0.0", "apple-m2", ""), "NEON dotprod"),
        (("aarch64-unknown-linux-gnu", "cortex-a72", "+neon,-dotprod"), "NEON"),
        (("powerpc64le-unknown-linux-gnu", "pwr9", ""), "portable"),
    ],
)
def test_other_machines_get_their_own_instructions(target, name):
    assert choose(*target).name == name


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("x86_64 znver5 +avx512bw,+avx512vnni", {"int8": {"vpdpbusd": 24}, "int12": {"vpdpwssd": 80}}),
        ("x86_64 skylake-avx512 +avx512bw", {"int12": {"vpmaddwd": 24}}),
        ("aarch64 neoverse-n1 +dotprod", {"int8": {"sdot": 24}, "int12": {"smlal": 12, "smlal2": 12}}),
        ("aarch64 cortex-a72 +neon", {"int8": {"smlal": 12, "smlal2": 12}}),
    ],
)
def test_the_tiles_loops_multiply_with_no_shuffles_and_no_spills(target, expected):
    architecture, cpu, features = target.split()
    loops = json.loads(run_module("tests.cpu.assembly", f"{architecture}-linux-gnu", cpu, features))
    for name, counts in expected.items():
        found = Counter(line.split()[0] for line in loops[name].splitlines())
        assert {instruction: found[instruction] for instruction in counts} == counts
    for loop in loops.values():
        assert not re.search(r"\t(ext|uzp|zip|trn|tbl|rev|dup|addp|vpshuf|vperm|vpunpck)|%rsp|\[sp", loop)
