"""Records the network's operations as a table of phases, and quantises the matrices that they use."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from model.backends.cpu.quantise import Bytes, Matrix, quantise, round_up, stored_bytes
from model.backends.cpu.state import PHASE, Kind, allocate
from model.backends.cpu.tiles import PANEL
from model.backends.step import Floats
from model.networks.config import Config


def values(parameter: Tensor | None, size: int = 0) -> Floats:
    """A parameter's own memory. One that is absent is zeros."""
    return np.zeros(size, np.float32) if parameter is None else parameter.detach().numpy()


class Recorder:
    """An `Ops` that computes nothing. The kernels know where each activation lives, so the tensors are only tokens."""

    def __init__(self, config: Config, vocab_size: int, bits: int) -> None:
        self.config, self.vocab_size, self.bits = config, vocab_size, bits
        self.head_width = round_up(config.head_width, 16)
        self.records: list[dict[str, float]] = []
        self.matrices: list[tuple[dict[str, Any], Matrix]] = []
        self.weight_bytes = self.float_count = 0
        self.pending_norm: nn.LayerNorm | None = None
        self.picked = False

    def embed(self, ids: Tensor, wte: nn.Embedding, wpe: nn.Embedding) -> Tensor:
        # Copies, so that the checkpoint's memory can be let go.
        self.wte, self.wpe = wte.weight.detach().to(torch.float16, copy=True).numpy(), values(wpe.weight).copy()
        return ids

    def norm(self, x: Tensor, ln: nn.LayerNorm) -> Tensor:
        self.pending_norm = ln  # it becomes part of the next product
        return x

    def attend(self, h: Tensor, c_attn: nn.Linear, layer: int) -> Tensor:
        weight, bias = self._pad_heads(values(c_attn.weight)), self._pad_heads(values(c_attn.bias, c_attn.out_features))
        self._product(Kind.QKV, weight.T, bias, layer)
        # Once the last layer's keys and values are stored, a row matters only if its logits are wanted.
        self.picked = layer == self.config.layers - 1
        scale = self.config.attention_scale(layer)
        self.records.append({"kind": Kind.ATTEND, "picked": self.picked, "layer": layer, "constant": scale})
        return h

    def expand(self, h: Tensor, c_fc: nn.Linear) -> Tensor:
        kind = Kind[self.config.activation.upper()]
        self._product(kind, values(c_fc.weight).T, values(c_fc.bias, c_fc.out_features))
        return h

    def add(self, x: Tensor, h: Tensor, c_proj: nn.Linear) -> Tensor:
        weight = values(c_proj.weight).T
        if self.records[-1]["kind"] == Kind.ATTEND:
            weight = self._pad_heads(weight)
        self._product(Kind.RESIDUAL, weight, values(c_proj.bias, c_proj.out_features))
        return x

    def logits(self, x: Tensor, ln_f: nn.LayerNorm, lm_head: nn.Linear) -> Tensor:
        self.norm(x, ln_f)
        self._product(Kind.LOGITS, values(lm_head.weight)[: self.vocab_size].T, values(None, self.vocab_size))
        return x

    def _pad_heads(self, array: Floats) -> Floats:
        """Pads each head along the first axis to whole vectors."""
        if self.head_width == self.config.head_width:
            return array
        heads = array.reshape(-1, self.config.head_width, *array.shape[1:])
        padded = np.zeros((len(heads), self.head_width, *array.shape[1:]), np.float32)
        padded[:, : self.config.head_width] = heads
        return padded.reshape(-1, *array.shape[1:])

    def _product(self, kind: Kind, weight: Floats, bias: Floats, layer: int = 0) -> None:
        """Two phases: one packs the rows, the other multiplies them by `weight` [inputs, outputs]."""
        ln, self.pending_norm = self.pending_norm, None
        inputs, outputs = round_up(len(weight), 16), round_up(len(bias), PANEL)
        record = {"picked": self.picked, "layer": layer, "inputs": inputs, "outputs": outputs, "bits": self.bits}
        record |= {"kind": kind, "weights": self.weight_bytes, "floats": self.float_count}
        self.records += [{**record, "kind": Kind.NORM if ln else Kind.PACK, "constant": self.config.eps}, {**record}]
        gain = values(ln.weight) if ln else np.ones(len(weight), np.float32)
        self.matrices.append((record, Matrix(weight, bias, gain, values(ln.bias if ln else None, len(weight)))))
        self.weight_bytes += stored_bytes(inputs, outputs, self.bits)
        self.float_count += 2 * inputs + outputs

    def phases(self) -> NDArray[Any]:
        return np.array([tuple(record.get(name, 0) for name in PHASE.names or ()) for record in self.records], PHASE)

    def quantised(self, threads: int) -> tuple[Bytes, Floats]:
        """The arrays that the phases point into."""
        weights, _ = allocate((self.weight_bytes,), np.uint8, huge_pages=True)
        floats, _ = allocate((self.float_count,), np.float32)

        def fill(record: dict[str, Any], matrix: Matrix) -> None:
            gains, means, bias, _ = np.split(
                floats[record["floats"] :], np.cumsum([record["inputs"], record["inputs"], record["outputs"]])
            )
            if record["kind"] == Kind.LOGITS:
                bias[:] = -np.inf  # stays in the padding, which is thus never drawn
            quantise(matrix, record["bits"], weights[record["weights"] :], gains, means, bias)

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(fill, *zip(*reversed(self.matrices), strict=True)))  # the head takes longest, so goes first
        return weights, floats
