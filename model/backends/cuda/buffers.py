"""Everything large on the device. It is allocated once, and every graph uses the same addresses."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from model.backends.step import PAGE, Capacity
from model.networks.config import Config
from model.networks.gpt2 import GPT


def padded_vocab(config: Config) -> int:
    """Whole blocks for every tiling, and rows of logits that stay aligned."""
    return -(-config.vocab_size // 256) * 256


def copy_to_device(network: GPT, device: torch.device) -> GPT:
    """A copy as the kernels want it: contiguous fp16 matrices, fp32 vectors, and zeros for an absent bias."""

    def convert(source: Tensor) -> nn.Parameter:
        by_token = source is network.wte.weight or source is network.lm_head.weight
        rows = padded_vocab(network.config) if by_token else len(source)
        dtype = torch.float16 if source.ndim == 2 else torch.float32
        target = torch.zeros(rows, *source.shape[1:], dtype=dtype, device=device)
        target[: len(source)] = source.detach()
        return nn.Parameter(target, requires_grad=False)

    # The memo makes deepcopy take these in place of the parameters. A tied head is one parameter, and stays one.
    copy = deepcopy(network, memo={id(parameter): convert(parameter) for parameter in network.parameters()})
    for module in copy.modules():
        if isinstance(module, nn.Linear | nn.LayerNorm) and module.bias is None:
            module.bias = convert(torch.zeros(len(module.weight)))
    return copy


class Memory:
    """The cache, and the activations for a step of `rows` rows. A smaller step uses the start of each."""

    def __init__(self, config: Config, capacity: Capacity, rows: int, device: torch.device) -> None:
        def halves(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=torch.float16, device=device)

        self.cache = halves(config.layers, capacity.pages, PAGE, 2 * config.width)  # a token's keys, then its values
        self.residual = torch.empty(rows, config.width, dtype=torch.float32, device=device)
        self.normed = halves(max(rows, capacity.picks), config.width)
        self.queries = halves(rows, config.width)
        self.mixed = halves(rows, config.width)
        self.hidden = halves(rows, config.hidden_width)
        self.logits = torch.zeros(capacity.picks, padded_vocab(config), dtype=torch.float32, device=device)
        self.drawn = torch.zeros(capacity.picks, dtype=torch.int32, device=device)
        self.last_drawn = torch.zeros(capacity.slots, dtype=torch.int32, device=device)
