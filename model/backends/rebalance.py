"""Brings outlying channels into the range of the kernels' 16-bit numbers, without changing what a network computes.

A channel that one layer writes and the next reads can be multiplied by any factor in the first and divided by it in
the second. Training may leave that factor anywhere, and fp32 does not mind. With a power of two, no bit of an fp32
result changes. The pairs are keys and queries, values and `attn.c_proj`, a ReLU's inputs and `mlp.c_proj`, and each
norm and the matrix after it.
"""

import math

import torch
from torch import Tensor, nn

from model.errors import UserError
from model.networks.gpt2 import GPT, Block

LIMIT = 64.0  # a channel of this size is outlying. The largest in the GPT-2 checkpoints up to medium is 28
FP16_MAX = 65504
SMALLEST = 2.0**-40  # stands for the size of a channel that is all zeros


def rebalance(network: GPT) -> None:
    """Replaces the parameters that need it, and writes to none: they may share their memory with the caller's.

    Afterwards no norm's output, query, key or value can overflow fp16. Raises UserError where that cannot be had.
    """
    for block in network.h:
        assert isinstance(block, Block)
        _rebalance_attention(block)
        if network.config.activation == "relu":  # a GELU does not commute with a factor
            _rebalance_mlp(block)
        # The norms come last, because an outlying row of a matrix would make all of its columns look large.
        _rebalance_norm(block.ln_1, block.attn.c_attn)
        _rebalance_norm(block.ln_2, block.mlp.c_fc)
    _rebalance_norm(network.ln_f, network.lm_head)


def _rebalance_attention(block: Block) -> None:
    queries, keys, values = _output_sizes(block.ln_1, block.attn.c_attn).chunk(3)
    key_factors = _factors(keys, queries, len(keys))
    value_factors = _factors(values, _input_sizes(block.attn.c_proj), len(values))
    _scale_outputs(block.attn.c_attn, torch.cat([1 / key_factors, key_factors, value_factors]))
    _scale_inputs(block.attn.c_proj, 1 / value_factors)


def _rebalance_mlp(block: Block) -> None:
    mlp = block.mlp
    factors = _factors(_output_sizes(block.ln_2, mlp.c_fc), _input_sizes(mlp.c_proj), mlp.c_fc.in_features)
    _scale_outputs(mlp.c_fc, factors)
    _scale_inputs(mlp.c_proj, 1 / factors)


def _rebalance_norm(ln: nn.LayerNorm, layer: nn.Linear) -> None:
    sizes = ln.weight.abs() if ln.bias is None else ln.weight.abs() + ln.bias.abs()
    factors = _factors(sizes, _input_sizes(layer), len(sizes))
    _scale_outputs(ln, factors)
    _scale_inputs(layer, 1 / factors)


def _output_sizes(ln: nn.LayerNorm, layer: nn.Linear) -> Tensor:
    """The size of each channel of `layer(ln(x))`: its spread for a typical x, plus its offset."""
    spreads: Tensor = (layer.weight.square() @ ln.weight.square()).sqrt()
    offsets: Tensor = layer(torch.zeros_like(ln.weight) if ln.bias is None else ln.bias)
    return spreads + offsets.abs()


def _input_sizes(layer: nn.Linear) -> Tensor:
    """The length of each input channel's weights. A factor shows in every row, so a square of the matrix is enough."""
    return layer.weight[: layer.in_features].square().sum(0).sqrt()


def _factors(written: Tensor, read: Tensor, width: int) -> Tensor:
    """For each channel, the power of two that gives its two sides the same size, or 1 if neither is outlying."""
    exponents = (read.clamp(min=SMALLEST).log2() - written.clamp(min=SMALLEST).log2()) / 2
    factors = torch.where(torch.maximum(written, read) > LIMIT, exponents.round().exp2(), 1)
    # A normalised row has length sqrt(width), so no activation exceeds its channel's size by more than that.
    if not torch.maximum(written * factors, read / factors).max() <= FP16_MAX / math.sqrt(width):
        raise UserError("The model has weights that are not finite, or too large for 16-bit numbers.")
    return factors


def _scale_outputs(module: nn.Linear | nn.LayerNorm, factors: Tensor) -> None:
    if (factors != 1).any():
        by_row = factors if module.weight.ndim == 1 else factors[:, None]
        module.weight = nn.Parameter(module.weight * by_row, requires_grad=False)
        if module.bias is not None:
            module.bias = nn.Parameter(module.bias * factors, requires_grad=False)


def _scale_inputs(layer: nn.Linear, factors: Tensor) -> None:
    if (factors != 1).any():  # a tied head gets weights of its own
        layer.weight = nn.Parameter(layer.weight * factors, requires_grad=False)
