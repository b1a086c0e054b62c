"""Works out a network's config from a checkpoint's settings and the shapes of its tensors."""

import logging
import re
from typing import Any

from model.checkpoints.layouts import HuggingFace, Layout
from model.errors import UserError
from model.networks.config import SIZES, Activation, Config

# By transformers' names. The first of each kind is the one that we write.
ACTIVATIONS: dict[str, Activation] = {
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu": "gelu_erf",
    "gelu_python": "gelu_erf",
    "relu": "relu",
}
# Our field: its key in Hugging Face's config.json.
HUGGING_FACE_KEYS = {
    "vocab_size": "vocab_size",
    "context": "n_positions",
    "width": "n_embd",
    "layers": "n_layer",
    "heads": "n_head",
    "mlp_width": "n_inner",
    "eps": "layer_norm_epsilon",
    "tied_head": "tie_word_embeddings",
    "scale_by_head_width": "scale_attn_weights",
    "scale_by_layer": "scale_attn_by_inverse_layer_idx",
    "dropout": "resid_pdrop",
}
_HEADS = ("n_head", "n_heads", "num_heads", "num_attention_heads", "num_head", "nhead", "nheads", "heads")
_LAYERS = ("n_layer", "n_layers", "num_layers", "num_hidden_layers")
_DROPOUT = ("resid_pdrop", "dropout", "drop_rate")
_BLOCK_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")  # the 3 in "h.3.mlp.0.weight"


def describe(layout: Layout, heads: int | None, origin: str) -> Config:
    """Its head is untied and it has every bias: which of those the file can do without shows in the tensors."""

    def setting(kind: Any, *keys: str, default: Any = None) -> Any:
        key = next((key for key in keys if layout.settings.get(key) is not None), None)
        if key is None:
            return default
        if not isinstance(layout.settings[key], kind):
            raise UserError(f"{origin} gives {key} as {layout.settings[key]!r}, which is the wrong type: correct it.")
        return layout.settings[key]

    def size(ours: str, axis: int, field: str) -> int:
        """Hugging Face's config is binding, so that a tensor which contradicts it is reported."""
        if isinstance(layout, HuggingFace) and (recorded := setting(int, HUGGING_FACE_KEYS[field])):
            return int(recorded)
        tensor = layout.get(ours)
        if tensor is None or tensor.ndim != 2:
            raise UserError(
                f"{origin} has no matrix {layout.names(ours)[0]!r}, so it is not whole or its layout is not a known "
                "one: see docs/checkpoints.md."
            )
        return tensor.shape[axis]

    activation = setting(str, "activation_function")
    if activation is not None and activation not in ACTIVATIONS:
        raise UserError(f"{origin} uses the activation {activation!r}: only GELU and ReLU models can be loaded.")
    width = size("wpe.weight", 1, "width")
    hidden_width = size("h.0.mlp.c_fc.weight", int(layout.transposed), "mlp_width")
    numbers = {match[0] for name in layout.tensors if (match := _BLOCK_NUMBER.search(name))}
    dropouts = (layout.settings.get(key) for key in _DROPOUT)  # some configs hold an nn.Dropout there
    config = Config(
        vocab_size=size("wte.weight", 0, "vocab_size"),
        context=size("wpe.weight", 0, "context"),
        width=width,
        layers=setting(int, *_LAYERS, default=len(numbers)),
        heads=_heads(_recorded_heads(layout), heads, width, origin),
        mlp_width=None if hidden_width == 4 * width else hidden_width,
        activation=layout.activation if activation is None else ACTIVATIONS[activation],
        eps=setting(float | int, HUGGING_FACE_KEYS["eps"], default=layout.eps),
        head_bias=layout.get("lm_head.bias") is not None,
        tied_head=False,
        scale_by_head_width=setting(bool, HUGGING_FACE_KEYS["scale_by_head_width"], default=True),
        scale_by_layer=setting(bool, HUGGING_FACE_KEYS["scale_by_layer"], default=False),
        dropout=next((rate for rate in dropouts if isinstance(rate, float)), 0.0),
    )
    if activation is None and layout.activation_in_doubt:
        logging.getLogger("gpt2").warning(
            "%s does not record its GELU, so it gets nanoGPT's exact one. If it was trained with the tanh form, "
            'save "activation_function": "gelu_new" beside the weights.',
            origin,
        )
    return config


def _recorded_heads(layout: Layout) -> int | None:
    return next((count for key in _HEADS if type(count := layout.settings.get(key)) is int), None)


def _heads(recorded: int | None, given: int | None, width: int, origin: str) -> int:
    if recorded is not None:
        if given not in (None, recorded):
            raise UserError(f"{origin} records {recorded} attention heads, not {given}: leave out `heads`.")
        return recorded
    if given is not None:
        return given
    usual = {size[0]: size[2] for size in SIZES.values()}.get(width) or (width // 64 if width % 64 == 0 else 4)
    hint = f"{usual} is usual for" if width % usual == 0 else "it divides"
    raise UserError(
        f"{origin} does not record how many attention heads it has: "
        f"give the number that it was trained with as `heads` ({hint} its width of {width})."
    )
