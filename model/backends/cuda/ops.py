"""The network's operations as kernel launches."""

import math

import triton
from torch import Tensor, nn

from model.backends.cuda import attention, linear, rows, sampler
from model.backends.cuda.buffers import Buffers
from model.backends.cuda.card import Card
from model.backends.cuda.inputs import StepInputs
from model.backends.cuda.launch import OPTIONS
from model.backends.cuda.tilings import Product, Table, tiling_for
from model.backends.step import NOT_FINITE, PAGE
from model.networks.config import Config


def block_for(size: int) -> int:
    """Triton's blocks are powers of two, and those of a product are at least 16 long."""
    block: int = triton.next_power_of_2(max(size, 16))
    return block


class TritonOps:
    """`Ops` for whatever step `inputs` holds when the kernels run. Activations are flat: [rows, width].

    Nothing here allocates or reads a tensor's contents, so the launches can be recorded once and replayed.
    """

    def __init__(self, config: Config, buffers: Buffers, inputs: StepInputs, card: Card, table: Table) -> None:
        self.config = config
        self.buffers = buffers
        self.card = card
        self.table = table
        self.step = inputs.on_device
        self.rows = inputs.rows
        self.picks = inputs.picks
        self.chained = {"PDL": card.pdl, "launch_pdl": card.pdl, **OPTIONS}  # for every kernel but the first
        self.row_shape = {"WIDTH": config.width, "BLOCK": block_for(config.width)}

    def embed(self, ids: Tensor, wte: nn.Embedding, wpe: nn.Embedding) -> Tensor:
        x = self.buffers.residual[: self.rows]
        inputs = (ids, self.step.positions, self.step.slots, self.buffers.last_drawn, self.step.row_count)
        rows.embed[(self.rows,)](x, *inputs, wte.weight, wpe.weight, **self.row_shape, **OPTIONS)
        return x

    def norm(self, x: Tensor, ln: nn.LayerNorm) -> Tensor:
        return self._norm(self.buffers.normed[: self.rows], x, ln, self.step.row_count)

    def attend(self, h: Tensor, c_attn: nn.Linear, layer: int) -> Tensor:
        config = self.config
        cache = self.buffers.cache[layer]
        queries = self._linear(self.buffers.queries[: self.rows], h, c_attn, "qkv", self.step.row_count, cache)
        mixed = self.buffers.mixed[: self.rows]
        tiles, max_pages = self.step.tile_pages.shape
        attention.attend[tiles, config.heads](
            mixed,
            queries,
            cache,
            self.step.tile_firsts,
            self.step.tile_heights,
            self.step.tile_pages,
            self.step.positions,
            config.attention_scale(layer) * math.log2(math.e),
            WIDTH=config.width,
            HEAD_WIDTH=config.head_width,
            BLOCK_HEAD=block_for(config.head_width),
            MAX_PAGES=max_pages,
            PAGE=PAGE,
            **attention.SETTINGS,
            **self.chained,
        )
        return mixed

    def expand(self, h: Tensor, c_fc: nn.Linear) -> Tensor:
        return self._linear(self.buffers.hidden[: self.rows], h, c_fc, self.config.activation, self.step.row_count)

    def add(self, x: Tensor, h: Tensor, c_proj: nn.Linear) -> Tensor:
        return self._linear(x, h, c_proj, "add", self.step.row_count)

    def logits(self, x: Tensor, ln_f: nn.LayerNorm, lm_head: nn.Linear) -> Tensor:
        picked = self._norm(self.buffers.normed[: self.picks], x, ln_f, self.step.pick_count, self.step.picks)
        return self._linear(self.buffers.logits[: self.picks], picked, lm_head, "store", self.step.pick_count)

    def sample(self, count: Tensor, vocab_size: int) -> None:
        """Draws from the first `count` rows of logits."""
        sampler.sample[(self.picks,)](
            self.buffers.drawn,
            self.buffers.last_drawn,
            self.buffers.logits,
            count,
            self.step.picks,
            self.step.slots,
            self.step.keys,
            self.step.temperatures,
            self.step.top_ks,
            self.step.top_ps,
            self.step.min_ps,
            self.step.typical_ps,
            NOT_FINITE=NOT_FINITE,
            STRIDE=self.buffers.logits.stride(0),
            **sampler.settings(vocab_size),
            **self.chained,
        )

    def _norm(self, out: Tensor, x: Tensor, ln: nn.LayerNorm, count: Tensor, picks: Tensor | None = None) -> Tensor:
        rows.norm[(len(out),)](out, x, ln.weight, ln.bias, count, picks, EPS=ln.eps, **self.row_shape, **self.chained)
        return out

    def _linear(
        self, out: Tensor, h: Tensor, layer: nn.Linear, then: str, count: Tensor, cache: Tensor | None = None
    ) -> Tensor:
        n, k = layer.weight.shape
        tiling = tiling_for(Product(len(h), n, k), self.card, self.table)
        # Narrower blocks that divide the columns need no mask. Those of "qkv" come in three parts of k each.
        block_n = block_for(math.gcd(tiling.block_n, k if then == "qkv" else n))
        # Given a single step along k, the compiler would start the sum from the bias, and so round differently.
        block_k = min(tiling.block_k, block_for(triton.cdiv(k, 2)))
        linear.linear[triton.cdiv(len(h), tiling.block_m), triton.cdiv(n, block_n)](
            out,
            h,
            layer.weight,
            layer.bias,
            count,
            cache,
            self.step.entries,
            N=n,
            K=k,
            THEN=then,
            BLOCK_M=tiling.block_m,
            BLOCK_N=block_n,
            BLOCK_K=block_k,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **self.chained,
        )
        return out
