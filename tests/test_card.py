"""`make card` reports every part, whatever happens to the others. Short scripts play the parts."""

import sys

import pytest

from benchmarks.card import __main__ as card
from benchmarks.card.models import find_model
from model.checkpoints import open_checkpoint
from model.tokenizers.tokenizer import Tokenizer

SCRIPTS = {
    "machine": "print('a fine machine')",
    "check": "print('```text'); raise RuntimeError('no kernel image')",
    "gpt2": "import signal; signal.pause()",
    "cpu": "import os; print('offline', os.environ['HF_HUB_OFFLINE'])",
}


def test_a_crash_and_a_hang_do_not_stop_the_other_parts(tmp_path, monkeypatch):
    run_part = card.run_part

    def run_script(part, command, limit):
        assert 0 < limit <= card.SECONDS < 8 * 60
        return run_part(part, [sys.executable, "-c", SCRIPTS[part]], 0.01 if part == "gpt2" else limit)

    monkeypatch.setattr(card, "run_part", run_script)
    monkeypatch.setattr(sys, "argv", ["card", "cpu", "gpt2", "check", "--out", str(tmp_path / "report.md")])
    with pytest.raises(SystemExit) as ending:
        card.main()
    assert ending.value.code

    report = (tmp_path / "report.md").read_text()
    verdicts = [line.split(" | ")[:2] for line in report.splitlines() if line.startswith("| ")][1:]
    assert verdicts == [["| machine", "passed"], ["| check", "FAILED"], ["| gpt2", "OUT OF TIME"], ["| cpu", "passed"]]
    for text in ("a fine machine", "RuntimeError: no kernel image", "offline 1"):
        assert text in report
    assert report.count("```") == 4


def test_the_stand_in_for_a_model_opens_and_spells_text(tmp_path):
    checkpoint = open_checkpoint(find_model("gpt2", tmp_path, tiny=True))
    tokenizer = Tokenizer(checkpoint.vocabulary)
    assert checkpoint.vocab_size == checkpoint.network.config.vocab_size
    assert tokenizer.decode(tokenizer.encode("A class défines objects.")) == "A class défines objects."
