from importlib.util import find_spec

import pytest

# Without a card, "cuda" is Triton's interpreter.
KERNELS = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not find_spec("triton"), reason="needs Triton"))]
