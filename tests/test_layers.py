"""Imports point one way, api -> engine -> model, and the processes that need no PyTorch load none."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def imports_under(folder):
    nodes = [node for path in (ROOT / folder).rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    plain = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return plain | {f"{node.module}.{a.name}" for node in nodes if isinstance(node, ast.ImportFrom) for a in node.names}


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("model", ("app", "fastapi")),
        ("app/engine", ("app.api", "app.commands", "app.cli", "fastapi", "starlette")),
        ("app/api", ("app.commands", "app.cli")),
    ],
)
def test_imports_point_one_way(folder, forbidden):
    imports = imports_under(folder)
    assert imports
    assert [name for name in imports if name.startswith(forbidden)] == []


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("app.cli", {"torch", "fastapi", "numpy", "pydantic"}),
        ("app.api.worker", {"torch", "numba", "transformers"}),
        ("app.engine.setup", {"transformers", "fastapi", "torch._dynamo"}),
    ],
)
def test_a_process_loads_only_what_it_needs(module, heavy):
    script = f"import sys, {module}; print(*sys.modules)"
    assert heavy & set(subprocess.check_output([sys.executable, "-c", script], text=True).split()) == set()
