"""GPT-2, written once. The modules own the weights; an `Ops` says how each operation is carried out."""

import math

from torch import Tensor, nn

from model.networks.config import Config
from model.networks.language_model import LanguageModel
from model.networks.ops import Ops, PlainOps


class Attention(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.c_attn = nn.Linear(config.width, 3 * config.width, bias=config.qkv_bias)
        self.c_proj = nn.Linear(config.width, config.width, bias=config.bias)


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.c_fc = nn.Linear(config.width, config.hidden_width, bias=config.bias)
        self.c_proj = nn.Linear(config.hidden_width, config.width, bias=config.bias)


class Block(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.ln_1 = nn.LayerNorm(config.width, config.eps, bias=config.bias)
        self.attn = Attention(config, layer)
        self.ln_2 = nn.LayerNorm(config.width, config.eps, bias=config.bias)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        mixed = ops.attend(ops.norm(x, self.ln_1), self.attn.c_attn, self.attn.layer)
        x = ops.add(x, mixed, self.attn.c_proj)
        hidden = ops.expand(ops.norm(x, self.ln_2), self.mlp.c_fc)
        return ops.add(x, hidden, self.mlp.c_proj)


class GPT(LanguageModel):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.wte = nn.Embedding(config.vocab_size, config.width)
        self.wpe = nn.Embedding(config.context, config.width)
        self.h = nn.ModuleList(Block(config, layer) for layer in range(config.layers))
        self.ln_f = nn.LayerNorm(config.width, config.eps, bias=config.bias)
        self.lm_head = nn.Linear(config.width, config.vocab_size, bias=config.head_bias)
        if config.tied_head:
            self.lm_head.weight = self.wte.weight
        if not self.wte.weight.is_meta:  # a loader builds on the meta device, then puts its own tensors in
            self._initialise()

    def _initialise(self) -> None:
        """As in the GPT-2 paper: the 2 x layers projections that add to the residual stream start smaller."""
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            elif name.endswith("c_proj.weight"):
                nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * self.config.layers))
            elif parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, ids: Tensor, ops: Ops | None = None) -> Tensor:
        """Token ids [B, T] to fp32 logits [B, T, V]."""
        ops = ops or PlainOps(self.config, self.config.dropout if self.training else 0.0)
        with self._computing():
            x = ops.embed(ids, self.wte, self.wpe)
            for block in self.h:
                x = block(x, ops)
            return ops.logits(x, self.ln_f, self.lm_head)
