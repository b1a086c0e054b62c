"""What a checkpoint holds, whatever kind of file held it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from model.tokenizers.characters import TABLE_NAMES

_DEEPEST = 24  # levels of nesting: far more than any checkpoint has


@dataclass(frozen=True)
class Contents:
    origin: str  # the path or hub name, for messages
    tensors: dict[str, Tensor]  # by name, after the keys of the dicts around them: "model/transformer.wte.weight"
    settings: dict[str, Any] = field(default_factory=dict)  # every other value, by its own key alone

    @classmethod
    def of_tree(cls, origin: str, tree: object) -> "Contents":
        """Flattens nested dicts. Of two settings with one name, the one that describes the model wins."""
        leaves = list(_leaves(tree, (), set()))
        tensors = {"/".join(path): value for path, value in leaves if isinstance(value, Tensor)}
        # nanoGPT's `config` holds the command line's defaults even where `model_args` has overruled them.
        leaves.sort(key=lambda leaf: (any("model" in key for key in leaf[0][:-1]), -len(leaf[0])))
        settings = {path[-1]: value for path, value in leaves if path and not isinstance(value, Tensor)}
        return cls(origin, tensors, settings)


def _leaves(node: object, path: tuple[str, ...], seen: set[int]) -> Iterator[tuple[tuple[str, ...], object]]:
    if not isinstance(node, Mapping) or (path and path[-1] in TABLE_NAMES):
        yield path, node
    elif id(node) not in seen and len(path) < _DEEPEST:
        seen.add(id(node))
        for key, child in node.items():
            yield from _leaves(child, (*path, str(key)), seen)
