"""The command line, run as users run it: from a folder that has a model.py and an app.py of their own."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import model
from app.cli import with_environment_variables
from model.engine.windows import scoring_spans
from tests.checkpoints.samples import path_of
from tests.client import COUNTING, post


@pytest.fixture
def run(tmp_path):
    for name in ("model.py", "app.py"):
        (tmp_path / name).write_text("raise SystemExit('the wrong module')")

    def run(*arguments, status=0):
        command = [Path(sys.executable).with_name("gpt2-server"), *map(str, arguments)]
        env = os.environ | {"PYTHONPATH": os.pathsep.join([".", os.environ.get("PYTHONPATH", "")])}
        done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    return run


@pytest.mark.parametrize(("command", "flag"), [("score", "context"), ("bench", "warmup")])
def test_a_flag_that_means_something_else_to_train_has_its_own_variable(command, flag, monkeypatch):
    """GPT2_CONTEXT=128 was meant for `train`, and `score` put the text "128" before every record."""
    commands = with_environment_variables().commands
    monkeypatch.setenv("GPT2_OUT", "out.csv")
    monkeypatch.setenv(f"GPT2_{flag.upper()}", "128")

    def value_in(name):
        return commands[name].make_context(name, ["file"]).params[flag]

    assert value_in(command) in (None, 1)
    monkeypatch.setenv(f"GPT2_{command.upper()}_{flag.upper()}", "7")
    assert (value_in("train"), float(value_in(command))) == (128, 7)


def test_the_version_is_that_of_the_server(run, http):
    assert run("--version") == f"gpt2-server {http.get('/info').json()['version']}\n"


def test_generate_gives_the_servers_text(run, http):
    expected = post(http, "/generate", prompt=COUNTING, seed=4, max_tokens=12, top_p=0.9)["text"]
    assert run("generate", COUNTING, "--seed=4", "--max-tokens=12", "--top-p=0.9") == COUNTING + expected + "\n"
    assert run("generate", "Hi", "--top-p=2", status=1).startswith("Error: --top-p is not valid")


@pytest.mark.parametrize(("word", "value"), [("true", True), ("false", False), ("never", "never")])
def test_early_stopping_takes_each_of_its_values(word, value):
    generate = with_environment_variables().commands["generate"]
    flags = generate.make_context("generate", ["Hi", "--early-stopping", word]).params
    assert model.SamplingParams(early_stopping=flags["early_stopping"]).early_stopping == value


def test_generate_takes_every_option_of_the_server(run, http):
    options = {"n": 2, "logprobs": 1, "logit_bias": {"11": 4}, "typical_p": 0.8, "stop": ["x", "y"], "seed": 1}
    flags = ["--n=2", "--logprobs=1", '--logit-bias={"11": 4}', "--typical-p=0.8", "--stop=x", "--stop=y", "--seed=1"]
    printed = run("generate", COUNTING, *flags, "--max-tokens=4", "--json")
    assert json.loads(printed) == post(http, "/generate", prompt=COUNTING, max_tokens=4, **options)


def test_check_holds_the_real_model_to_its_bound(run):
    report = run("check")
    assert float(report.split("tokens: ")[1].split()[0]) < 5e-5
    assert report.endswith("OK\n")


def test_perplexity_is_that_of_the_plain_network(run, tmp_path, tiny_folder):
    (tmp_path / "text.txt").write_bytes(b"\xef\xbb\xbf" + b" a b c\r\n" * 400)
    ids = torch.tensor([[257, 275, 269, 198] * 400])
    network = model.load(tiny_folder).requires_grad_(False)
    first = network(ids[:, :1023])[0]
    second = network(ids[:, 600:-1])[0, 423:]
    loss = torch.nn.functional.cross_entropy(torch.cat([first, second]), ids[0, 1:])
    result = json.loads(run("perplexity", "text.txt", "--model", tiny_folder, "--stride=600", "--json"))
    assert (result["tokens"], result["scored_tokens"]) == (1600, 1599)
    assert result["perplexity"] == pytest.approx(math.exp(loss), rel=1e-3)


def test_adjoining_windows_leave_out_their_first_tokens():
    assert list(scoring_spans(9, context=4, stride=4)) == [(0, 1, 4), (4, 5, 8)]
    assert list(scoring_spans(7, context=4, stride=2)) == [(0, 1, 4), (2, 4, 6), (4, 6, 7)]


def test_export_writes_a_folder_and_overwrites_nothing(run, tmp_path):
    source = path_of("split-qkv-bare")
    run("export", source, "--heads=4", "--out=folder")
    ids = torch.arange(9)[None]
    torch.testing.assert_close(model.load(tmp_path / "folder")(ids), model.load(source, heads=4)(ids))
    assert "already there" in run("export", source, "--heads=4", "--out=folder", status=1)


def test_bench_starts_a_server_and_compares_it_with_a_peer(run, server, tiny_folder, monkeypatch):
    monkeypatch.setenv("GPT2_LOG_LEVEL", "warning")
    quick = "solo", "--rounds=1", "--seconds=0.01", "--warmup=0"
    [result] = json.loads(run("bench", *quick, "--model", tiny_folder, "--peer", server.url + "/v1", "--json"))
    assert result["ratio"] == pytest.approx(result["server"]["tokens_per_s"] / result["peer"]["tokens_per_s"], abs=0.01)
    assert "first p99 ms" in run("bench", *quick, "--url", server.url)
    assert "no workload" in run("bench", "duo", status=1)
