import errno
import itertools
import os
import pty
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import model
from app.commands.launch import COMMAND
from model import UserError
from model.training import state
from model.training.folder import STATE, claim
from tests.training.runs import SMALL, TEXT, before_step, contents, record_in, run


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    run(folder := tmp_path_factory.mktemp("run"))
    return folder


@pytest.fixture
def finished(original, tmp_path):
    return shutil.copytree(original, tmp_path / "finished")


@pytest.mark.parametrize(
    ("number", "flags"),
    [(signal.SIGINT, {"dropout": 0.2}), (signal.SIGTERM, {"precision": "fp16"}), (signal.SIGINT, {"bigram": True})],
)
def test_a_stopped_and_resumed_run_equals_an_unbroken_one(tmp_path, monkeypatch, number, flags):
    run(tmp_path / "unbroken", **flags)
    before_step(monkeypatch, 2, lambda _: signal.raise_signal(number))
    with pytest.raises(SystemExit) as stop:
        run(tmp_path / "stopped", **flags)
    assert (stop.value.code, record_in(tmp_path / "stopped").step) == (128 + number, 2)
    run(tmp_path / "stopped", resume=True, **flags)
    assert contents(tmp_path / "stopped") == contents(tmp_path / "unbroken")


def test_the_command_shows_a_bar_and_ctrl_c_keeps_the_work(tmp_path):
    screen, terminal = pty.openpty()
    flags = [f"--{name}={value}" for name, value in (SMALL | {"steps": 10**7, "threads": 1, "out": tmp_path}).items()]
    env = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen([*COMMAND, "train", TEXT, *flags], stdout=subprocess.PIPE, stderr=terminal, env=env) as child:
        try:
            os.close(terminal)
            shown = b""
            while b"loss" not in shown:
                shown += os.read(screen, 4096)
            child.send_signal(signal.SIGINT)
            assert child.wait(60) == 130
        finally:
            child.kill()
            os.close(screen)
        assert b"/10000000" in shown
        assert f"Stopped after step {record_in(tmp_path).step:,}:".encode() in child.stdout.read()
    assert model.load(tmp_path).config.width == 8


def test_a_kill_at_any_point_of_a_save_leaves_a_run_that_resumes(finished, tmp_path, monkeypatch):
    """Copies the folder just before each file takes its place, while another run is being overwritten."""
    numbers = itertools.count()
    replace = Path.replace

    def copy_and_replace(source, target):
        if target.parent == finished:
            shutil.copytree(finished, tmp_path / f"kill{next(numbers)}")
        replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_and_replace)
        run(finished, overwrite=True, width=16)
    kills = sorted(tmp_path.glob("kill*"))
    assert len(kills) == 12
    for folder in kills:
        if (folder / "model.safetensors").exists():
            assert model.load(folder).config == record_in(folder).config
        assert run(folder, resume=True).step == 6
        assert folder.name == "kill0" or contents(folder) == contents(finished)


@pytest.mark.parametrize("files_that_fit", range(6))
def test_a_disk_that_fills_during_an_overwrite_leaves_the_old_run(finished, original, monkeypatch, files_that_fit):
    written = itertools.count()

    def sync(descriptor):
        if next(written) >= files_that_fit:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(UserError, match=r"finished/[\w.]+ cannot be written \(No space left"):
        run(finished, overwrite=True, width=16)
    assert contents(finished) == contents(original)


@pytest.mark.parametrize(("step", "factor"), [(4, float("nan")), (6, 1e4)])
def test_a_diverged_run_keeps_its_last_good_save(tmp_path, monkeypatch, step, factor):
    good = {}

    def spoil(trainer):
        good.update(contents(tmp_path))
        trainer.network.ln_f.weight.data *= factor

    before_step(monkeypatch, step, spoil)
    with pytest.raises(UserError, match=f"diverged by step {step}"):
        run(tmp_path)
    assert contents(tmp_path) == good
    assert record_in(tmp_path).step == 3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({}, "holds another run"),
        ({"overwrite": True, "learning_rate": 1e30, "validation": 0, "steps": 1}, "diverged"),
        ({"resume": True, "overwrite": True}, "does not go with"),
        ({"resume": True, "steps": 9}, "started with --steps 6"),
        ({"resume": True, "bigram": True}, "started with no --bigram"),
        ({"resume": True, "files": [Path(__file__)]}, "other text"),
    ],
)
def test_a_finished_run_survives(finished, original, flags, cause):
    with pytest.raises(UserError, match=cause):
        run(finished, **flags)
    assert contents(finished) == contents(original)


@pytest.mark.parametrize("overwrite", [False, True])
def test_other_files_are_never_overwritten(tmp_path, overwrite):
    (tmp_path / "config.json").write_text("mine")
    for out, cause in ((tmp_path, "not a training run"), (tmp_path / "config.json", "as a folder")):
        with pytest.raises(UserError, match=cause):
            run(out, overwrite=overwrite)
    assert contents(tmp_path) == {"config.json": b"mine"}


def test_two_runs_cannot_share_a_folder(tmp_path):
    with claim(tmp_path), pytest.raises(UserError, match="Another run"):
        run(tmp_path)


def test_a_damaged_or_later_state_is_explained(finished, monkeypatch):
    monkeypatch.setattr(state, "FORMAT", 0)
    with pytest.raises(UserError, match="later release"):
        run(finished, resume=True)
    os.truncate(finished / STATE, 2000)
    with pytest.raises(UserError, match="not a whole training state"):
        run(finished, resume=True)
