"""Triton's interpreter runs the kernels in NumPy, on a machine without a card."""

from typing import Any

import numpy as np


def fix_order_of_sums() -> None:
    """Makes its matrix product sum every row in the same order, as a tensor core does and NumPy's BLAS does not."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def create_dot(_: object, left: Any, right: Any, total: Any, *options: object) -> Any:
        operands = (np.ascontiguousarray(block.data, np.float32) for block in (left, right))
        return TensorHandle(np.einsum("mk,kn->mn", *operands) + total.data, total.dtype.scalar)

    InterpreterBuilder.create_dot = create_dot
