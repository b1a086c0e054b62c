"""What this machine offers. Importing this does not import torch."""

import contextlib
import os
from pathlib import Path, PurePosixPath
from typing import Literal

import psutil

Weights = Literal["int16", "int12", "int8"]  # how the CPU kernels can store a matrix

CGROUP = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def _read(file: Path) -> str:
    """Nothing where there are no cgroups, or a sandbox hides them."""
    with contextlib.suppress(OSError):
        return file.read_text(errors="surrogateescape")
    return ""


def _cgroup_folders(mount: Path, membership: Path, controller: str) -> set[Path]:
    """This process's cgroups and all those above them, whose limits apply too. A container's is the mount's root."""
    folders = {mount, mount / controller}
    for line in _read(membership).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # version 2, or version 1
            root = mount / controller if controllers else mount
            path = PurePosixPath(name.lstrip("/"))
            folders.update(root / group for group in (path, *path.parents))
    return folders


def _limits(folder: Path, *files: str) -> list[int]:
    """The numbers in those of the files that exist. "No limit" is written as max or -1, and so left out."""
    return [int(word) for file in files for word in _read(folder / file).split() if word.isdigit()]


def usable_cores(mount: Path = CGROUP, membership: Path = MEMBERSHIP) -> int:
    """Physical cores, within the affinity mask and any cgroup's quota: kernel threads spin, so more only hurt."""
    cores = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    for folder in _cgroup_folders(mount, membership, "cpu"):
        match _limits(folder, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                cores = min(cores, quota // period)
    return max(1, cores)


def free_memory(mount: Path = CGROUP, membership: Path = MEMBERSHIP) -> int:
    """Bytes that this process can still take, within any cgroup's limit."""
    taken = psutil.Process().memory_info()
    own = taken.rss - getattr(taken, "shared", 0)  # a mapped checkpoint gives way when memory is short
    free: int = psutil.virtual_memory().available
    for folder in _cgroup_folders(mount, membership, "memory"):
        for limit in _limits(folder, "memory.max", "memory.high", "memory.limit_in_bytes"):
            free = min(free, limit - own)
    return free
