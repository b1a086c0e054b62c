"""llm.c's model files: a header of 256 integers, then the tensors with no names and no gaps."""

import math
import struct
from pathlib import Path

import torch

from model.errors import UserError

MAGIC = struct.pack("<i", 20240326)
_HEADER_BYTES = 1024
_DTYPES = {3: torch.float32, 5: torch.bfloat16}  # by version


def read(path: Path) -> dict[str, object]:
    """The tensors under GPT-2's own names, and the settings that the header and the format imply."""
    with path.open("rb") as file:
        _, version, context, vocab_size, layers, heads, width, padded = struct.unpack("<8i", file.read(32))
    if version not in _DTYPES:
        raise UserError(f"{path} has version {version} of llm.c's format: write it again as version 3 or 5.")
    matrices = {
        "ln_1": (width,),
        "attn.c_attn": (3 * width, width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (4 * width, width),
        "mlp.c_proj": (width, 4 * width),
    }
    shapes: dict[str, tuple[int, ...]] = {"wte.weight": (padded, width), "wpe.weight": (context, width)}
    for name, shape in matrices.items():  # each is stacked over all layers
        shapes |= {f"h.*.{name}.weight": (layers, *shape), f"h.*.{name}.bias": (layers, shape[0])}
    shapes |= {"ln_f.weight": (width,), "ln_f.bias": (width,)}

    sizes = [math.prod(shape) for shape in shapes.values()]
    expected = _HEADER_BYTES + sum(sizes) * _DTYPES[version].itemsize
    found = path.stat().st_size
    if found != expected:
        raise ValueError(f"its header calls for {expected} bytes and it has {found}")
    values = torch.from_file(str(path), size=found, dtype=torch.uint8)[_HEADER_BYTES:].view(_DTYPES[version])
    tensors: dict[str, torch.Tensor] = {}
    for (name, shape), flat in zip(shapes.items(), values.split_with_sizes(sizes), strict=True):
        stack = flat.view(shape) if "*" in name else [flat.view(shape)]
        tensors |= {name.replace("*", str(layer)): tensor for layer, tensor in enumerate(stack)}
    tensors["wte.weight"] = tensors["wte.weight"][:vocab_size]
    return {**tensors, "n_head": heads, "activation_function": "gelu_new"}
