import logging

import pytest
from huggingface_hub import constants


@pytest.fixture(scope="package", autouse=True)
def _empty_tokenizer_cache(tmp_path_factory):
    """Entries from an earlier run would hide a change in how tokenizers are read."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)  # which would move with it
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def log(caplog, monkeypatch):
    """What the library logs, whether or not a command has set up its logger."""
    monkeypatch.setattr(logging.getLogger("gpt2"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("gpt2"), "propagate", False)
    caplog.set_level(logging.INFO, "gpt2")
    return caplog
