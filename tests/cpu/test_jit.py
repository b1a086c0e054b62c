"""A fault in Numba's cache costs a compilation, and nothing else."""

import resource

import numba
import pytest

from model.backends.cpu import jit


def double(x):
    return 2 * x


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(numba.config, "CACHE_LOCATOR_CLASSES", "UserProvidedCacheLocator")
    return tmp_path / "cache"


def start():
    """Runs the kernel as a new process would. Returns whether it came from the cache."""
    kernel = jit.entry_point(double)
    assert kernel(21) == 42
    return bool(kernel.stats.cache_hits)


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_truncated_file_is_replaced(folder, caplog, pattern, share):
    assert [start(), start()] == [False, True]
    [file] = folder.rglob(pattern)
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    assert [start(), start()] == [False, True]
    assert caplog.text.count("compiled again") == 1


def test_with_no_folder_to_write_to_it_compiles_at_each_start(folder, caplog):
    folder.touch()  # unlike a read-only folder, a file in its place stops root too
    assert [start(), start()] == [False, False]
    assert "NUMBA_CACHE_DIR" in caplog.text


@pytest.mark.parametrize("room_for_the_index", [False, True])
def test_a_full_disk_leaves_no_older_code_in_use(folder, caplog, monkeypatch, room_for_the_index):
    start()
    [index] = folder.rglob("*.nbi")
    monkeypatch.setattr(jit, "source_digest", lambda: "a newer version")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (index.stat().st_size * room_for_the_index, limits[1]))
    try:
        cached = start()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot be cached" in caplog.text
    assert [cached, start(), start()] == [False, False, True]
