"""`make` finds a Python that is new enough, or says so and leaves nothing behind. Shell scripts play the Pythons."""

import shutil
import subprocess
from pathlib import Path

import pytest

OLD_PYTHON = "#!/bin/sh\nexit 1\n"
NEW_PYTHON = """#!/bin/sh
if [ "$1 $2 $3" = "-m venv --clear" ]; then rm -rf .venv && mkdir -p .venv/bin && cp "$0" .venv/bin/python; fi
"""


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def make(tmp_path):
    shutil.copy(Path(__file__).parent.parent / "Makefile", tmp_path)
    for name in ("pyproject.toml", "constraints.txt"):
        (tmp_path / name).touch()
    for name in ("python3", "python3.11", "python3.12", "python3.13"):
        write_program(tmp_path / "bin" / name, OLD_PYTHON)

    def make(*arguments):
        command = ["make", ".venv/installed", *arguments]
        environment = {"PATH": f"{tmp_path}/bin:/usr/bin:/bin"}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    return make


@pytest.mark.parametrize("arguments", [[], ["PYTHON=python3"]])
def test_an_old_python_is_refused_before_anything_is_made(make, tmp_path, arguments):
    result = make(*arguments)
    assert result.returncode != 0
    assert "needs Python 3.11 or later" in result.stderr
    assert not (tmp_path / ".venv").exists()


def test_a_venv_left_by_an_old_python_is_made_again_with_a_newer_one(make, tmp_path):
    write_program(tmp_path / ".venv/bin/python", OLD_PYTHON)
    write_program(tmp_path / "bin/python3.12", NEW_PYTHON)
    assert make().returncode == 0
    assert (tmp_path / ".venv/bin/python").read_text() == NEW_PYTHON


def test_a_sound_venv_is_kept(make, tmp_path):
    write_program(tmp_path / ".venv/bin/python", NEW_PYTHON)
    (tmp_path / ".venv/my-package").touch()
    assert make().returncode == 0
    assert (tmp_path / ".venv/my-package").exists()
