"""Imports point one way, and the processes that need no PyTorch load none."""

import ast
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# Each part of the library may import only from those after it.
LIBRARY = ["llm", "engine", "training", "backends", "checkpoints", "data", "tokenizers", "networks"]


def imports_of(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    plain = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return plain | {f"{node.module}.{a.name}" for node in nodes if isinstance(node, ast.ImportFrom) for a in node.names}


def imports_under(folder):
    paths = list((ROOT / folder).rglob("*.py")) or [ROOT / f"{folder}.py"]
    return {name for path in paths for name in imports_of(path)}


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("model", ("app", "fastapi", "starlette", "uvicorn", "typer", "click")),
        *((f"model/{part}", tuple(f"model.{above}." for above in LIBRARY[:i])) for i, part in enumerate(LIBRARY) if i),
        ("app/api", ("app.server", "app.commands", "app.jobs", "app.cli")),
        ("app/jobs", ("app.api", "app.server", "app.commands", "app.cli")),
        ("app/server", ("app.commands", "app.cli")),
        ("app/commands", ("app.api", "app.server", "app.cli")),
    ],
)
def test_imports_point_one_way(folder, forbidden):
    imports = imports_under(folder)
    assert imports
    assert [name for name in imports if name.startswith(forbidden)] == []


def test_no_modules_import_each_other_in_a_circle():
    paths = [path for package in ("app", "model") for path in (ROOT / package).rglob("*.py")]
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in paths}
    needs = defaultdict(set)
    for module, path in modules.items():
        for name in imports_of(path):
            needs[module] |= {name, name.rpartition(".")[0]} & modules.keys()
    assert "model.llm" in list(TopologicalSorter(needs).static_order())  # which raises at a circle


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("model", {"torch", "pydantic"}),
        ("app.cli", {"torch", "fastapi", "numpy"}),
        ("app.server.supervisor", {"torch", "fastapi"}),
        ("app.server.worker", {"torch", "numba", "transformers"}),
        ("model.llm", {"transformers", "fastapi", "torch._dynamo"}),
    ],
)
def test_a_process_loads_only_what_it_needs(module, heavy):
    script = f"import sys, {module}; print(*sys.modules)"
    assert heavy & set(subprocess.check_output([sys.executable, "-c", script], text=True).split()) == set()
