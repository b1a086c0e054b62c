"""The limits that containers and systemd set."""

import os

import psutil
import pytest

from model.machine import free_memory, usable_cores

SERVICE = "system.slice/gpt2.service"
VERSION_2 = f"0::/{SERVICE}\n"
VERSION_1 = f"4:memory:/{SERVICE}\n3:cpu,cpuacct:/{SERVICE}\n2:cpuset:/other\n1:name=systemd:/other\n"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Eight cores, and a cgroup mount that holds the given files."""
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)

    def write(membership, files):
        for name, text in (files | ({"membership": membership} if membership else {})).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path, tmp_path / "membership"

    return write


def quota_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        (None, {}, 8),
        ("0::/\n", {"cpu.max": "250000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 8),
        (VERSION_2, {f"{SERVICE}/cpu.max": "300000 100000\n"}, 3),
        (VERSION_2, {f"{SERVICE}/cpu.max": "500000 100000\n", "system.slice/cpu.max": "400000 100000\n"}, 4),
        (VERSION_2, {"user.slice/cpu.max": "100000 100000\n"}, 8),
        (VERSION_1, quota_1("cpu", 100000), 1),  # a container that sees the host's names
        (VERSION_1, quota_1("cpu", -1) | quota_1("cpu/other", 100000), 8),
        (VERSION_1, quota_1(f"cpu/{SERVICE}", 200000), 2),
    ],
)
def test_threads_stay_within_the_tightest_quota(machine, membership, files, cores):
    assert usable_cores(*machine(membership, files)) == cores


@pytest.mark.parametrize(
    ("membership", "file", "applies"),
    [
        ("0::/\n", "memory.max", True),
        (VERSION_2, f"{SERVICE}/memory.max", True),
        (VERSION_2, "system.slice/memory.high", True),
        (VERSION_2, "user.slice/memory.max", False),
        (VERSION_1, f"memory/{SERVICE}/memory.limit_in_bytes", True),
    ],
)
def test_free_memory_stays_within_a_limit_that_applies(machine, membership, file, applies):
    assert (free_memory(*machine(membership, {file: "100000000\n"})) < 10**8) == applies
