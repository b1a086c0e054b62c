"""Imports this project's `model` and `app` packages, even where a model.py or an app.py of yours would hide them.

The `gpt2-server` command starts here. Beside a model.py of your own, write `from gpt2_server import model`.
"""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType


def _import_ours(name: str) -> ModuleType:
    spec = PathFinder.find_spec(name, [str(Path(__file__).parent)])
    assert spec and spec.loader and spec.origin
    if name not in sys.modules:
        sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    elif Path(imported := sys.modules[name].__file__ or name).resolve() != Path(spec.origin).resolve():
        raise ImportError(f"{imported} is already imported as `{name}`, which gpt2-server needs: rename that file.")
    return sys.modules[name]


_import_ours("model")
import model as model  # noqa: E402 (now it is ours, and type checkers can follow it)


def main() -> None:
    _import_ours("app")
    from app.cli import main

    main()


if __name__ == "__main__":
    main()
