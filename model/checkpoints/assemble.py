"""Builds a network around a checkpoint's tensors, accounting for every one. fp32 tensors are used where they lie."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from model.checkpoints.classifiers import Head, take_head
from model.checkpoints.contents import Contents
from model.checkpoints.describe import describe
from model.checkpoints.layouts import BigramTable, Layout, recognise
from model.errors import UserError
from model.networks.bigram import Bigram
from model.networks.config import Config
from model.networks.gpt2 import GPT

Network = TypeVar("Network", GPT, Bigram)

_WTE = "wte.weight"
_HEAD = "lm_head.weight"

# The heads of TRL's value model, and of transformers' multiple-choice, classification and question-answering models.
_UNUSED_HEAD = re.compile(r"(v_head|value_head|multiple_choice_head|score|classifier|qa_outputs)\.")


class _SkipInitialisation(TorchFunctionMode):
    """Drawing random numbers on the meta device would import torch's compiler, which takes as long as torch itself."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if getattr(func, "__module__", None) == nn.init.__name__ else func(*args, **kwargs or {})


def skeleton(kind: type[Network], config: Config) -> Network:
    """A network with shapes and no values."""
    with torch.device("meta"), _SkipInitialisation():
        return kind(config)


def is_block_matrix(name: str, tensor: Tensor) -> bool:
    """Whether this is one of the matrices that some layouts store transposed."""
    return name.startswith("h.") and tensor.ndim == 2


def assemble(contents: Contents, heads: int | None, keep_classifier: bool = False) -> tuple[GPT | Bigram, Head | None]:
    """The network, and its classification head if it has one that is to be kept."""
    if heads is not None and type(heads) is not int:
        raise UserError(f"`heads` must be a whole number, not {heads!r}.")
    layout = recognise(contents)
    if isinstance(layout, BigramTable):
        ((name, table),) = layout.tensors.items()
        rows = len(table) if table.ndim else 1
        weights = {name: _checked(name, table, (rows, rows), contents.origin)}
        return _filled(skeleton(Bigram, Bigram.config_for(rows)), weights), None

    head = take_head(layout)
    _leave_out_unused_heads(layout, contents.origin, [head.name] if head and not keep_classifier else [])
    _restore_tied_twin(layout)
    config = describe(layout, heads, contents.origin)
    weights = _gather(layout, skeleton(GPT, config).state_dict(), contents.origin)
    config = replace(
        config,
        tied_head=layout.settings.get("tie_word_embeddings") is not False and weights[_HEAD].equal(weights[_WTE]),
        bias=_keeps_biases("bias", layout, weights),
        qkv_bias=_keeps_biases("qkv_bias", layout, weights),
    )
    network = _filled(skeleton(GPT, config), weights)
    if config.tied_head:
        network.lm_head.weight = network.wte.weight
    return network, _checked_head(head, config.width, contents.origin) if head and keep_classifier else None


def _checked_head(head: Head, width: int, origin: str) -> Head:
    classes = max(len(head.weight), 1) if head.weight.ndim else 1
    weight = _checked(f"{head.name}.weight", head.weight, (classes, width), origin)
    bias = None if head.bias is None else _checked(f"{head.name}.bias", head.bias, (classes,), origin)
    return Head(head.name, weight, bias)


def _filled(network: Network, weights: dict[str, Tensor]) -> Network:
    network.load_state_dict({name: weights[name] for name in network.state_dict()}, assign=True)
    return network.eval()


def _leave_out_unused_heads(layout: Layout, origin: str, already_out: list[str]) -> None:
    unused = {name: match[1] for name in layout.tensors if (match := _UNUSED_HEAD.match(name))}
    for name in unused:
        del layout.tensors[name]
    if heads := ", ".join(sorted({*unused.values(), *already_out})):
        logging.getLogger("gpt2").warning(
            "%s has a head that generation does not use, which is left out: %s.", origin, heads
        )


def _restore_tied_twin(layout: Layout) -> None:
    """A file may hold either one of a tied embedding and head."""
    if layout.settings.get("tie_word_embeddings", layout.tied):
        for absent, present in ((_HEAD, _WTE), (_WTE, _HEAD)):
            if (twin := layout.get(present)) is not None:
                layout.tensors.setdefault(layout.names(absent)[0], twin)


def _gather(layout: Layout, wanted: dict[str, Tensor], origin: str) -> dict[str, Tensor]:
    """The file's tensors under our names and in our arrangement. A kind of bias that it lacks throughout is zero."""
    sources = {name: layout.names(name) for name in wanted}
    if unknown := sorted(layout.tensors.keys() - {part for parts in sources.values() for part in parts}):
        more = f" and {len(unknown) - 1} more" if len(unknown) > 1 else ""
        raise UserError(
            f"{origin} has the tensor {unknown[0]!r}{more}, which this GPT-2 has no place for: "
            "only the plain language model can be loaded, so save that alone."
        )
    stored_biases = {_bias_kind(name) for name, parts in sources.items() if not layout.tensors.keys().isdisjoint(parts)}
    weights = {}
    for name, model in wanted.items():
        if layout.optional_biases and _bias_kind(name) not in {None, *stored_biases}:
            weights[name] = torch.zeros(model.shape)
            continue
        flip = layout.transposed and is_block_matrix(name, model)
        shape = (len(model) // len(sources[name]), *model.shape[1:])
        parts = [
            _checked(part, layout.tensors.get(part), shape[:: -1 if flip else 1], origin) for part in sources[name]
        ]
        joined = parts[0] if len(parts) == 1 else torch.cat(parts)
        weights[name] = joined.T if flip else joined
    return weights


def _bias_kind(name: str) -> str | None:
    """Implementations switch biases on and off in these groups."""
    if not name.endswith(".bias") or name == "lm_head.bias":
        return None
    return next(kind for kind in ("ln_", "c_attn", "attn", "mlp") if kind in name)


def _keeps_biases(switch: str, layout: Layout, weights: dict[str, Tensor]) -> bool:
    """False if the file has none of the biases under this switch, or only the zeros that an export has to write."""
    names = [name for name in weights if _bias_kind(name) and ("c_attn" in name) == (switch == "qkv_bias")]
    if layout.settings.get(switch) is False:
        return any(weights[name].any() for name in names)
    return any(layout.get(name) is not None for name in names)


def _checked(name: str, tensor: Tensor | None, shape: tuple[int, ...], origin: str) -> Tensor:
    if tensor is None:
        raise UserError(f"{origin} lacks the tensor {name!r}: save the whole model again.")
    if tensor.shape != shape:
        raise UserError(
            f"The tensor {name!r} of {origin} has the shape {tuple(tensor.shape)} where {shape} is needed: "
            "check that the weights and the config belong to one model."
        )
    if not tensor.is_floating_point() or tensor.itemsize < 2 or tensor.is_meta or tensor.is_sparse:
        raise UserError(f"The tensor {name!r} of {origin} is quantised or empty: save it as dense 16 or 32-bit floats.")
    tensor = tensor.detach().float()
    if not tensor.sum().isfinite() and not tensor.isfinite().all():  # the sum is quick, but it can overflow
        raise UserError(f"The tensor {name!r} of {origin} holds NaN or infinity: use an earlier checkpoint.")
    return tensor
