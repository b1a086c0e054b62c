"""Generated requests, valid and not, from the server's own OpenAPI document."""

import subprocess
import sys
from pathlib import Path

from model.checkpoints import save_folder
from model.tokenizers.tokenizer import read_vocabulary
from tests.steps import random_network


def test_schemathesis_finds_no_server_error(serving, tmp_path):
    # A short context keeps valid requests quick.
    network = random_network(context=64, width=16, layers=1, heads=1)
    save_folder(network, read_vocabulary("gpt2"), tmp_path / "short")
    with serving(model=tmp_path / "short") as (server, _):
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json", "--seed=1"]
        command += ["--checks=not_a_server_error,status_code_conformance,content_type_conformance"]
        command += ["--phases=examples,fuzzing", "--max-examples=30", "--no-color"]
        command += ["--request-timeout=120", "--suppress-health-check=all"]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout
        log = server.log.read_text()
        assert log.count("route=/v1/completions status=200") > 1
        assert "Traceback" not in log
