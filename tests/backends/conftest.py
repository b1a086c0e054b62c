import pytest
import torch

GPU = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None


@pytest.fixture(params=["cpu", pytest.param(GPU, marks=pytest.mark.gpu, id="gpu")])
def device(request):
    return request.param or pytest.skip("needs a GPU")
