"""Every kernel compiles for real cards and fits them. The compiler needs a process without the interpreter."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cuda.ptx import actions_before_wait

CHAINED = {"norm", "linear", "attend", "sample"}
WIDEST_HEADS = {"width": 1024, "heads": 8, "activation": "gelu_erf"}
ODD = {"width": 50, "heads": 2, "mlp_width": 77, "vocab_size": 65, "activation": "relu"}

# The parameters that point to what no kernel writes: the weights, and the step's inputs.
WEIGHTS = {"gains", "biases", "weights"}
STEP_INPUTS = {"row_count", "entries", "picks", "positions", "slots", "tile_firsts", "tile_heights", "tile_pages"}
DRAWS = {"draw_count", "keys", "temperatures", "top_ks", "top_ps", "min_ps", "typical_ps"}
SAFE_BEFORE_WAIT = {f"read {name}" for name in WEIGHTS | STEP_INPUTS | DRAWS}


@pytest.mark.parametrize(
    ("sm", "shared_kb", "shape", "buckets"),
    [
        (80, 163, ODD, [16]),
        (89, 99, WIDEST_HEADS, [16, 64, 2048]),  # reaches every default tiling
        (90, 227, {}, [16]),
        (100, 227, {}, [64]),  # the smallest bucket that uses its tensor memory
        (120, 99, WIDEST_HEADS, [2048]),
    ],
    ids=["sm_80", "sm_89", "sm_90", "sm_100", "sm_120"],
)
def test_kernels_compile_fit_and_wait_for_their_inputs(sm, shared_kb, shape, buckets):
    command = [sys.executable, "-m", "tests.cuda.compile_for", *map(json.dumps, [sm, shape, *buckets])]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert {kernel["name"] for kernel in kernels} == CHAINED | {"embed"}
    for kernel in kernels:
        assert kernel["shared"] <= shared_kb * 1024, kernel
        # A kernel that started early and did not wait would read its inputs before they were written.
        assert kernel["launch_pdl"] == kernel["waits"] == (sm >= 90 and kernel["name"] in CHAINED)
        assert set(kernel["before_wait"]) <= SAFE_BEFORE_WAIT, kernel
        assert bool(kernel["before_wait"]) == kernel["waits"], "each reads its counts first, so the PTX was misread"
        if kernel["name"] == "linear":
            assert kernel["loops"], "without its loop the bias is added first, and this tiling gives other bits"
        if shape is not ODD and kernel["name"] in ("linear", "attend"):
            assert kernel["pipelined"], "a mask or a pointer has lost its alignment"


def test_what_is_unsafe_before_the_wait_is_found():
    ptx = """
        ld.param.b64 %rd1, [norm_param_0];
        ld.param.b64 %rd2, [norm_param_1];
        mad.wide.s32 %rd3, %r1, 4, %rd2;
        @%p1 ld.global.b32 { %r2 }, [ %rd3 + 0 ];
        st.global.b32 [ %rd1 + 0 ], { %r2 };
        @%p2 bra $L__BB0_2;
        griddepcontrol.wait;
        ld.global.b32 { %r3 }, [ %rd1 + 0 ];
    $L__BB0_2:
        ret;
    """
    assert actions_before_wait(ptx, ["out", "x"]) == {"read x", "write out", "skip the wait"}
