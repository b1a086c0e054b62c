"""How kernels are declared, how one hands over to the next, and how a run of them is recorded."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

jit: Callable[[Callable[..., Any]], Any] = triton.jit  # with a type, which Triton's own lacks

# For every launch. Triton's default for fusing multiplies with adds depends on its version.
OPTIONS = {"enable_fp_fusion": True}


@jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Programmatic dependent launch (sm_90 and up): lets the next kernel start, then waits for the previous one.

    Any number of earlier kernels may be running until this returns. Before it, read only what no kernel writes (the
    weights and the step's inputs), write nothing, and do not return: the next kernel relies on this one's wait.
    """
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


def record(launch: Callable[[], object], device: torch.device) -> Callable[[], object]:
    """Returns a function that repeats the kernels of `launch` on the current stream, as one CUDA graph.

    The graph holds addresses and no tensors, so the caller must keep alive whatever the kernels use.
    """
    if device.type != "cuda":
        return launch
    with torch.cuda.device(device):  # Triton launches on the current card. A graph remembers its own
        launch()  # compiles and loads the kernels, which cannot be done during a capture
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        # The default stream cannot be captured. `torch.cuda.graph` would do this too, but empties PyTorch's caches.
        with torch.cuda.stream(torch.cuda.Stream()):  # type: ignore[no-untyped-call]
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                launch()
            finally:
                graph.capture_end()
    return graph.replay
