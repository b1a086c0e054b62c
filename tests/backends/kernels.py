"""Where the Triton kernels run in the tests: on the card if there is one, and otherwise in the interpreter."""

from importlib.util import find_spec

import pytest
import torch

HAS_CARD = torch.cuda.is_available()
HAS_OTHER_CARD = HAS_CARD and (bool(torch.version.hip) or torch.cuda.get_device_capability() < (8, 0))

needs_triton = pytest.mark.skipif(
    HAS_OTHER_CARD or not find_spec("triton"), reason="the Triton kernels cannot run here"
)
KERNELS = ["cpu", pytest.param("cuda", marks=[needs_triton, pytest.mark.gpu] if HAS_CARD else needs_triton)]
