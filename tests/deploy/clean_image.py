"""The Dockerfile, carried out without Docker: its own commands, in a bare Debian that has only the files it copies.

This needs root, downloads packages and takes minutes, so it runs only when named, as .ci/run does.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import httpx
import psutil
import pytest

from tests.client import generate
from tests.deploy.dockerfile import instructions, setting
from tests.deploy.programs import ROOT, daemon, free_addresses, run

# How this machine's pip finds packages: the build, and only the build, is told the same.
PIP = {name: value for name, value in os.environ.items() if name.startswith("PIP_")}
# Where pip is given wheels of its own, PyTorch's CPU build is taken to be among them.
BUILD_ARGUMENTS = {"TORCH_INDEX": "file:///nonexistent"} if "PIP_FIND_LINKS" in PIP else {}


class Stage:
    """A stage's file system and environment. Stages that are not built on another start from a bare Debian."""

    def __init__(self, name, folder, parent=None):
        self.name = name
        self.root = folder / name
        self.env = dict(parent.env) if parent else {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
        self.arguments = {}
        self.steps = instructions(name)[len(instructions(parent.name)) if parent else 0 :]
        if parent:
            run("cp", "--archive", parent.root, self.root)

    def inside(self, *mounts, bind="--bind", env=None):
        """The start of a command line that runs a program in the stage."""
        variables = [word for pair in (self.env | (env or {})).items() for word in ("--setenv", *pair)]
        system = shlex.split("--proc /proc --dev /dev --ro-bind /sys /sys --perms 1777 --tmpfs /dev/shm --chdir /")
        process = ["--unshare-pid", "--as-pid-1", "--die-with-parent", "--clearenv", *variables]
        return ["bwrap", bind, self.root, "/", *system, *process, *mounts]

    def shell(self, command):
        paths = {value for value in PIP.values() if value.startswith("/")} if command.startswith("pip ") else ()
        mounts = [word for path in paths for word in ("--ro-bind-try", path, path)]
        return run(*self.inside(*mounts, env=PIP | self.arguments), "sh", "-c", command)

    def copy(self, text):
        *sources, destination = text.split()
        context = self.root.with_name(sources.pop(0).removeprefix("--from=")) if text.startswith("--from=") else ROOT
        destination = self.root / destination.lstrip("/")
        for source in (context / name.lstrip("/") for name in sources):
            if source.is_dir():
                shutil.copytree(source, destination, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                destination.mkdir(exist_ok=True)
                shutil.copy(source, destination)

    def build(self, steps=None):
        for instruction, text in steps or self.steps:
            if instruction == "FROM":
                release = re.fullmatch(r"debian:(\w+)-slim", text)[1]
                run("mmdebstrap", "--variant=minbase", release, self.root)
            elif instruction == "RUN":
                self.shell(text)
            elif instruction == "COPY":
                self.copy(text)
            elif instruction == "ENV":
                self.env |= dict(pair.split("=", 1) for pair in text.replace("$PATH", self.env["PATH"]).split())
            elif instruction == "ARG":
                name, default = text.split("=", 1)
                self.arguments[name] = BUILD_ARGUMENTS.get(name, default)
            else:
                assert instruction in ("VOLUME", "EXPOSE", "HEALTHCHECK", "ENTRYPOINT", "CMD", "USER")
        return self


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stages")
    try:
        yield Stage("base", folder).build()
    finally:
        shutil.rmtree(folder)


@pytest.fixture(scope="module")
def cpu(base):
    Stage("wheel", base.root.parent, base).build()
    return Stage("cpu", base.root.parent, base).build()


def test_the_cpu_image_is_whole_and_has_no_cuda(cpu):
    cpu.shell("pip check")
    packages = cpu.shell("pip freeze").lower()
    assert re.search(r"(?m)^torch==.*\+cpu$", packages)
    assert not re.search(r"nvidia|cuda|triton", packages)


def test_the_cpu_image_serves_as_its_user_with_only_its_volume_to_write_to(cpu, tiny_folder, tmp_path):
    volume = setting("cpu", "VOLUME")
    cache = tmp_path / "cache"
    run("cp", "--archive", cpu.root / volume.lstrip("/"), cache)  # as Docker fills a new volume
    shutil.copytree(tiny_folder, cache / "tiny")
    user, group = setting("cpu", "USER").split(":")
    run("chown", "--recursive", f"{user}:{group}", cache / "tiny")
    [address] = free_addresses(1)
    host, port = address.split(":")
    env = {"GPT2_MODEL": f"{volume}/tiny", "GPT2_HOST": host, "GPT2_PORT": port, "GPT2_THREADS": "1"}
    container = [
        *cpu.inside("--bind", cache, volume, "--perms", "1777", "--tmpfs", "/tmp", bind="--ro-bind", env=env),
        *("setpriv", "--reuid", user, "--regid", group, "--clear-groups", "--pdeathsig", "KILL"),
    ]
    health_check = [*container, *json.loads(setting("cpu", "HEALTHCHECK").partition(" CMD ")[2])]
    start = [*container, *json.loads(setting("cpu", "ENTRYPOINT")), *json.loads(setting("cpu", "CMD"))]

    assert subprocess.run(health_check, capture_output=True, check=False).returncode == 1
    with daemon(address, *start) as process, httpx.Client(base_url=f"http://{address}", timeout=120) as http:
        run(*health_check)
        assert len(generate(http, "One, two", max_tokens=4, ignore_eos=True)["token_ids"]) == 4
        pages = [f"/static/{page.name}" for page in (ROOT / "app/playground").glob("*.*")]
        assert [page for page in ("/", "/docs", *pages) if http.get(page).status_code != 200] == []
        assert list((cache / Path(cpu.env["NUMBA_CACHE_DIR"]).relative_to(volume)).rglob("*.nbc"))
        [server] = psutil.Process(process.pid).children()
        assert server.uids().effective != 0
        server.terminate()  # as `docker stop` does, to the container's process 1
        assert process.wait() == 0


def test_the_cuda_image_can_compile_a_python_extension_as_triton_does(base):
    cuda = Stage("cuda", base.root.parent, base)
    cuda.build([step for step in cuda.steps if "apt-get" in step[1]])
    include = cuda.shell("python -c 'import sysconfig; print(sysconfig.get_path(\"include\"))'").strip()
    cuda.shell(f"echo '#include <Python.h>' | gcc -shared -fPIC -I{include} -x c - -o /tmp/extension.so")
