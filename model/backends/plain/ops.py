"""The network's operations on a flat step, tile by tile. Nothing here waits for the device."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.backends.plain.tiles import QueryTiles, TileSizes, pad, query_tiles
from model.backends.scores import Upload
from model.backends.step import Step, cache_entries
from model.networks.config import Config


class AttentionCall(NamedTuple):
    rows: Tensor  # [tiles * queries]
    entries: Tensor  # [tiles * keys]
    mask: Tensor  # [tiles, 1, queries, keys]: 0, or -inf for a key that comes after the query


def attention_calls(tiles: QueryTiles, upload: Upload) -> Iterator[AttentionCall]:
    positions = upload(tiles.positions)
    later = torch.arange(tiles.entries.shape[1], device=positions.device) > positions[:, None, :, None]
    mask = torch.zeros_like(later, dtype=torch.float32).masked_fill_(later, -torch.inf)
    parts = (torch.split(tensor, tiles.per_call) for tensor in (upload(tiles.rows), upload(tiles.entries), mask))
    for rows, entries, call_mask in zip(*parts, strict=True):
        yield AttentionCall(rows.flatten(), entries.flatten(), call_mask)


def multiply(tile: Tensor, weight: Tensor) -> Tensor:
    """`tile @ weight.T`.

    The CPU does it as a 1x1 convolution in which the weights are the image and the tile's rows are the filters. That
    takes oneDNN, which reads the weights where they lie and gives each row a lane of its vectors. For so few rows it
    is up to three times as fast as BLAS. A GPU's convolution would round its inputs to TF32.
    """
    if not tile.is_cpu:
        return F.linear(tile, weight)
    image = weight[None, None].permute(0, 3, 1, 2)  # [1, inputs, 1, outputs], channels last
    return F.conv2d(image, tile[:, :, None, None])[0, :, 0]


class TiledOps:
    """`Ops` for one step. Activations are [rows, width], padded to whole tiles by repeating the last row."""

    def __init__(
        self, config: Config, step: Step, sizes: TileSizes, cache: Tensor, logits: Tensor, upload: Upload
    ) -> None:
        self.config = config
        self.sizes = sizes
        self.cache = cache  # [layers, entries, 2 * width]
        self.positions = upload(pad(step.positions, sizes.rows))
        self.entries = upload(cache_entries(step.page_table, step.slots, step.positions).astype("int64"))
        self.picks = upload(pad(step.picks, sizes.rows))
        self.out = logits[: len(self.picks)]
        groups, query_of_row = query_tiles(step, sizes)
        self.calls = [call for tiles in groups for call in attention_calls(tiles, upload)]
        self.query_of_row = upload(pad(query_of_row, sizes.rows))
        self.gathered = cache.new_empty(max(len(call.entries) for call in self.calls), 2 * config.width)
        # For each row, the sum of all its queries, keys and values: finite only if they all are.
        self.checksums = cache.new_zeros(len(self.entries))

    def embed(self, ids: Tensor, wte: nn.Embedding, wpe: nn.Embedding) -> Tensor:
        x: Tensor = wte(ids) + wpe(self.positions)
        return x

    def norm(self, x: Tensor, ln: nn.LayerNorm) -> Tensor:
        normed: Tensor = ln(x)  # it takes each row by itself, so it needs no tiles
        return normed

    def attend(self, h: Tensor, c_attn: nn.Linear, layer: int) -> Tensor:
        width = self.config.width
        qkv = self._linear(h, c_attn)[: len(self.entries)]
        self.checksums += qkv.sum(1)
        # The cache holds only finite numbers: a mask cannot hide NaN from the earlier rows of a tile.
        self.cache[layer].index_copy_(0, self.entries, qkv[:, width:].nan_to_num(0, 0, 0))
        queries = qkv[:, :width].contiguous()
        mixed = [self._attend(queries, call, layer) for call in self.calls]
        return torch.cat(mixed).index_select(0, self.query_of_row)

    def expand(self, h: Tensor, c_fc: nn.Linear) -> Tensor:
        hidden = self._linear(h, c_fc)
        if self.config.activation == "relu":
            return hidden.relu_()
        approximate = "tanh" if self.config.activation == "gelu_tanh" else "none"
        if hidden.is_cpu:  # there the end of each thread's share of a tensor takes scalar code, which rounds otherwise
            return torch.stack([F.gelu(row, approximate=approximate) for row in hidden])
        return F.gelu(hidden, approximate=approximate)

    def add(self, x: Tensor, h: Tensor, c_proj: nn.Linear) -> Tensor:
        return x + self._linear(h, c_proj)

    def logits(self, x: Tensor, ln_f: nn.LayerNorm, lm_head: nn.Linear) -> Tensor:
        self.residuals = x
        picked = self.norm(x.index_select(0, self.picks), ln_f)
        return self._linear(picked, lm_head, self.out[:, : lm_head.out_features])

    def _attend(self, queries: Tensor, call: AttentionCall, layer: int) -> Tensor:
        tiles = len(call.mask)
        heads = (self.config.heads, self.config.head_width)
        queries = queries.index_select(0, call.rows).view(tiles, -1, *heads).transpose(1, 2)
        cached = torch.index_select(self.cache[layer], 0, call.entries, out=self.gathered[: len(call.entries)])
        keys, values = cached.view(tiles, -1, 2, *heads).permute(2, 0, 3, 1, 4)  # each [tiles, heads, keys, head width]
        scale = self.config.attention_scale(layer)
        mixed = F.scaled_dot_product_attention(queries, keys, values, call.mask, scale=scale)
        return mixed.transpose(1, 2).reshape(-1, self.config.width)  # [tiles * queries, width]

    def _linear(self, h: Tensor, layer: nn.Linear, out: Tensor | None = None) -> Tensor:
        if out is None:
            out = h.new_empty(len(h), layer.out_features)
        for first in range(0, len(h), self.sizes.rows):
            tile = slice(first, first + self.sizes.rows)
            out[tile] = multiply(h[tile], layer.weight)
        return out if layer.bias is None else out.add_(layer.bias)
