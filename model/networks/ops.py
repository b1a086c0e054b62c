"""The operations that the network is made of, and their plain PyTorch form: the reference, with autograd."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.errors import UserError
from model.networks.config import Config


class Ops(Protocol):
    """What a back end gives the network. `x` is the residual stream; the other activations are the back end's own."""

    def embed(self, ids: Tensor, wte: nn.Embedding, wpe: nn.Embedding) -> Tensor:
        """The sum of the token and position embeddings."""

    def norm(self, x: Tensor, ln: nn.LayerNorm) -> Tensor:
        """Layer normalisation."""

    def attend(self, h: Tensor, c_attn: nn.Linear, layer: int) -> Tensor:
        """Projects to queries, keys and values, then runs causal attention."""

    def expand(self, h: Tensor, c_fc: nn.Linear) -> Tensor:
        """A projection, then the activation function."""

    def add(self, x: Tensor, h: Tensor, c_proj: nn.Linear) -> Tensor:
        """A projection, added to the residual stream."""

    def logits(self, x: Tensor, ln_f: nn.LayerNorm, lm_head: nn.Linear) -> Tensor:
        """The last norm and the head, for the rows whose logits are wanted."""


def look_up(table: nn.Embedding, ids: Tensor) -> Tensor:
    """The table's rows for token ids. The ids are not read here, which would wait for a card in every step."""
    if not isinstance(ids, Tensor):
        raise UserError(
            f"`ids` must be a tensor, not a {type(ids).__name__}: use torch.tensor([tokenizer.encode(text)])."
        )
    if ids.dtype not in (torch.int32, torch.int64):
        raise UserError(f"`ids` must be integers of 32 or 64 bits, not {ids.dtype}: use ids.long().")
    if ids.device != table.weight.device:
        raise UserError(
            f"`ids` is on {ids.device} and the network on {table.weight.device}: use ids.to(network.device)."
        )
    try:
        rows: Tensor = table(ids)
    except IndexError:  # on the CPU. On a card, PyTorch's own assertion reports it at the next wait.
        raise UserError(
            f"`ids` has an id outside 0 to {table.num_embeddings - 1}: use the model's tokenizer."
        ) from None
    return rows


class PlainOps:
    """Runs each operation at once on [B, T, width] tensors whose first token stands at position `start`."""

    def __init__(self, config: Config, dropout: float = 0.0, start: int = 0) -> None:
        self.config = config
        self.dropout = dropout
        self.start = start

    def embed(self, ids: Tensor, wte: nn.Embedding, wpe: nn.Embedding) -> Tensor:
        tokens = look_up(wte, ids)
        if ids.ndim != 2:
            raise UserError(f"`ids` must have the shape [batch, tokens], not {list(ids.shape)}.")
        end = self.start + ids.shape[1]
        if end > self.config.context:
            raise UserError(f"{end} tokens do not fit this model's context of {self.config.context}.")
        return F.dropout(tokens + wpe.weight[self.start : end], self.dropout)

    def norm(self, x: Tensor, ln: nn.LayerNorm) -> Tensor:
        normed: Tensor = ln(x)
        return normed

    def attend(self, h: Tensor, c_attn: nn.Linear, layer: int) -> Tensor:
        q, k, v = (
            part.unflatten(-1, (self.config.heads, -1)).transpose(1, 2)  # [B, heads, T, head width]
            for part in c_attn(h).chunk(3, dim=-1)
        )
        k, v = self.remember(k, v, layer)
        mixed = F.scaled_dot_product_attention(
            q, k, v, dropout_p=self.dropout, is_causal=q.shape[2] > 1, scale=self.config.attention_scale(layer)
        )
        return mixed.transpose(1, 2).flatten(2)  # [B, T, width]

    def remember(self, k: Tensor, v: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        """The keys and values to attend to. A subclass with a cache adds earlier ones, and feeds one token a call."""
        return k, v

    def expand(self, h: Tensor, c_fc: nn.Linear) -> Tensor:
        if self.config.activation == "relu":
            return torch.relu(c_fc(h))
        return F.gelu(c_fc(h), approximate="tanh" if self.config.activation == "gelu_tanh" else "none")

    def add(self, x: Tensor, h: Tensor, c_proj: nn.Linear) -> Tensor:
        return x + F.dropout(c_proj(h), self.dropout)

    def logits(self, x: Tensor, ln_f: nn.LayerNorm, lm_head: nn.Linear) -> Tensor:
        logits: Tensor = lm_head(ln_f(x))
        return logits.float()


class CachedOps(PlainOps):
    """For generating: keeps the keys and values of up to `room` positions, and gives the last position's logits."""

    def __init__(self, config: Config, room: int) -> None:
        super().__init__(config)
        self.room = room
        self.cache: dict[int, tuple[Tensor, Tensor]] = {}

    def remember(self, k: Tensor, v: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        batch, heads, count, head_width = k.shape
        if layer not in self.cache:  # allocated on first use, when the compute dtype shows
            shape = (batch, heads, self.room, head_width)
            self.cache[layer] = k.new_empty(shape), v.new_empty(shape)
        keys, values = self.cache[layer]
        end = self.start + count
        keys[:, :, self.start : end] = k
        values[:, :, self.start : end] = v
        return keys[:, :, :end], values[:, :, :end]

    def logits(self, x: Tensor, ln_f: nn.LayerNorm, lm_head: nn.Linear) -> Tensor:
        return super().logits(x[:, -1:], ln_f, lm_head)
