"""The kernels run on the card if there is one, and otherwise in Triton's interpreter. A process cannot do both."""

from importlib.util import find_spec

import pytest

from tests.backends.kernels import HAS_CARD, HAS_OTHER_CARD

if not find_spec("triton"):  # it has no build for macOS or Windows
    collect_ignore_glob = ["test_*.py"]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (HAS_OTHER_CARD or not HAS_CARD):
        pytest.skip("needs a CUDA card of sm_80 or later")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cpu" and HAS_CARD:
        pytest.skip("runs on the card instead")
    return request.param


@pytest.fixture(autouse=True)
def no_saved_tilings(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
