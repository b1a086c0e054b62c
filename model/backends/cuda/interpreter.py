"""Triton's interpreter, for tests on a machine without a card."""

import os
import sys

import numpy as np


def use_interpreter():
    """Call this before anything imports Triton, which settles then whether its functions are compiled."""
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError("Triton was imported before the interpreter was chosen.")
    os.environ["TRITON_INTERPRET"] = "1"
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def create_dot(_, left, right, total, *options):
        """Sums every row in the same order, as a tensor core does. The BLAS behind NumPy's matmul does not."""
        left, right = (np.ascontiguousarray(block.data, np.float32) for block in (left, right))
        return TensorHandle(np.einsum("mk,kn->mn", left, right) + total.data, total.dtype.scalar)

    InterpreterBuilder.create_dot = create_dot
