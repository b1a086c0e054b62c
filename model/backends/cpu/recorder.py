"""Records the network's operations as a table of phases, and quantises the matrices that they use."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from model.backends.cpu.quantise import Bytes, Matrix, quantise, stored_bytes
from model.backends.cpu.state import PHASE, Kind, allocate
from model.backends.cpu.tiles import PANEL
from model.backends.step import Floats, round_up
from model.networks.config import Config


def values(parameter: Tensor | None, size: int = 0) -> Floats:
    """A parameter's own memory. One that is absent is zeros."""
    return np.zeros(size, np.float32) if parameter is None else parameter.detach().numpy()


def padded_copy(table: Tensor, dtype: torch.dtype) -> NDArray[Any]:
    """Flat, with room for a whole vector at its end. Being a copy, it lets the checkpoint's memory go."""
    flat = torch.empty(table.numel() + 16, dtype=dtype, device="cpu")
    flat[: table.numel()].view_as(table).copy_(table.detach())
    return flat.numpy()


class Recorder:
    """An `Ops` that computes nothing. The kernels know where each activation lives, so it passes on empty tensors."""

    def __init__(self, config: Config, vocab_size: int, head_width: int, bits: int) -> None:
        self.config = config
        self.vocab_size = vocab_size
        self.head_width = head_width  # with its padding
        self.bits = bits
        self.records: list[dict[str, float]] = []
        self.matrices: list[tuple[dict[str, Any], Matrix]] = []
        self.weight_bytes = 0
        self.float_count = 0
        self.pending_norm: nn.LayerNorm | None = None
        self.picked = False

    def embed(self, ids: Tensor, wte: nn.Embedding, wpe: nn.Embedding) -> Tensor:
        self.wte = padded_copy(wte.weight, torch.float16).view(np.uint16)
        self.wpe = padded_copy(wpe.weight, torch.float32)
        self.records.append({"kind": Kind.EMBED})
        return ids

    def norm(self, x: Tensor, ln: nn.LayerNorm) -> Tensor:
        self.pending_norm = ln  # it becomes part of the next product
        return x

    def attend(self, h: Tensor, c_attn: nn.Linear, layer: int) -> Tensor:
        matrix = self._matrix(c_attn)
        bias = self._pad_heads(matrix.whole_bias().copy())
        bias.reshape(3, -1)[1] = 0  # the keys' bias moves all of a query's scores alike, so it would only use up bits
        weight = self._pad_heads(matrix.weight.T).T
        self._product(Kind.QKV, Matrix(weight, bias, matrix.gain, np.zeros_like(matrix.shift)))
        self.records.append({"kind": Kind.CACHE, "layer": layer})
        # Once the last layer's keys and values are stored, a row matters only if its logits are wanted.
        self.picked = layer == self.config.layers - 1
        scale = self.config.attention_scale(layer)
        self.records.append({"kind": Kind.ATTEND, "picked": self.picked, "layer": layer, "constant": scale})
        return h

    def expand(self, h: Tensor, c_fc: nn.Linear) -> Tensor:
        self._product(Kind[self.config.activation.upper()], self._matrix(c_fc))
        return h

    def add(self, x: Tensor, h: Tensor, c_proj: nn.Linear) -> Tensor:
        matrix = self._matrix(c_proj)
        if self.records[-1]["kind"] == Kind.ATTEND:
            weight = self._pad_heads(matrix.weight)
            matrix = Matrix(weight, matrix.bias, self._pad_heads(matrix.gain), self._pad_heads(matrix.shift))
        self._product(Kind.RESIDUAL, matrix)
        return x

    def logits(self, x: Tensor, ln_f: nn.LayerNorm, lm_head: nn.Linear) -> Tensor:
        self.norm(x, ln_f)
        matrix = self._matrix(lm_head)
        drawable = slice(self.vocab_size)
        self._product(Kind.LOGITS, matrix._replace(weight=matrix.weight[:, drawable], bias=matrix.bias[drawable]))
        return x

    def _pad_heads(self, array: Floats) -> Floats:
        """Pads each head along the first axis to whole vectors."""
        if self.head_width == self.config.head_width:
            return array
        heads = array.reshape(-1, self.config.head_width, *array.shape[1:])
        padded = np.zeros((len(heads), self.head_width, *array.shape[1:]), np.float32)
        padded[:, : self.config.head_width] = heads
        return padded.reshape(-1, *array.shape[1:])

    def _matrix(self, linear: nn.Linear) -> Matrix:
        """With the gain and the shift of the norm that comes before it, if one does."""
        ln = self.pending_norm
        gain = values(ln.weight) if ln else np.ones(linear.in_features, np.float32)
        shift = values(ln.bias if ln else None, linear.in_features)
        return Matrix(values(linear.weight).T, values(linear.bias, linear.out_features), gain, shift)

    def _product(self, kind: Kind, matrix: Matrix) -> None:
        """Two phases: one packs the rows, the other multiplies them by the matrix."""
        inputs = round_up(len(matrix.weight), 16)
        outputs = round_up(len(matrix.bias), PANEL)
        record = {"kind": kind, "picked": self.picked, "inputs": inputs, "outputs": outputs, "bits": self.bits}
        record |= {"weights": self.weight_bytes, "floats": self.float_count}
        packing = Kind.NORM if self.pending_norm else Kind.PACK
        self.records += [{**record, "kind": packing, "constant": self.config.eps}, {**record}]
        self.matrices.append((record, matrix))
        self.pending_norm = None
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
