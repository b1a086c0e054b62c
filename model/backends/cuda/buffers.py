"""Everything large on the card. It is allocated once, and every graph uses the same addresses."""

import torch
from torch import Tensor, nn

from model.backends.step import PAGE, Capacity, padded_vocab
from model.backends.weights import convert_network
from model.networks.config import Config
from model.networks.gpt2 import GPT


def copy_to_device(network: GPT, device: torch.device) -> GPT:
    """A copy as the kernels want it: contiguous fp16 matrices, fp32 vectors, and zeros for an absent bias."""
    by_token = {network.wte.weight, network.lm_head.weight, network.lm_head.bias}

    def convert(source: Tensor) -> Tensor:
        rows = padded_vocab(len(source)) if source in by_token else len(source)
        dtype = torch.float16 if source.ndim == 2 else torch.float32
        target = torch.zeros(rows, *source.shape[1:], dtype=dtype, device=device)
        target[: len(source)] = source.detach()
        return target

    copy = convert_network(network, convert)
    for module in copy.modules():
        if isinstance(module, nn.Linear | nn.LayerNorm) and module.bias is None:
            zeros = torch.zeros(len(module.weight), dtype=torch.float32, device=device)
            module.bias = nn.Parameter(zeros, requires_grad=False)
    return copy


class Buffers:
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
        self.logits = torch.zeros(capacity.picks, padded_vocab(config.vocab_size), dtype=torch.float32, device=device)
        self.drawn = torch.zeros(capacity.picks, dtype=torch.int32, device=device)
        self.last_drawn = torch.zeros(capacity.slots, dtype=torch.int32, device=device)
