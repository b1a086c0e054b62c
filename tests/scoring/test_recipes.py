"""Runs docs/recipes.md from top to bottom."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

from tests.scoring.test_pooling import save_classifier

PAGE = Path(__file__).parents[2] / "docs" / "recipes.md"


def test_the_recipes_run(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    save_classifier(tmp_path / "my-classifier", id2label={0: "negative", 1: "positive"})
    page = re.sub("(http://)?localhost:8000", server.url, PAGE.read_text())
    names = {}
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "sh":
            subprocess.run(["bash", "-ec", code], check=True)
        elif "import ray" not in code:
            exec(code, names)

    batch = {"text": np.array(["One text.", "And another."], object)}  # as Ray Data hands it over
    expected = [score.perplexity for score in names["llm"].score(list(batch["text"]))]
    assert names["Perplexities"]()(batch)["perplexity"].tolist() == expected
    names["llm"].close()
