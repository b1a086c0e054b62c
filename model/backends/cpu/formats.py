"""How many bits each choice of `weights` gives to what, and the cache's size. This imports neither Numba nor torch."""

from typing import NamedTuple

from model.backends.step import PAGE, round_up
from model.machine import Weights
from model.networks.config import Config

CACHE_LINE = 64  # bytes
SCALES_BYTES = 2 * PAGE * 4  # a head's fp32 scales in a page: one for each token's key, then one for each value


class Bits(NamedTuple):
    weights: int  # at 8, the activations are rounded to 8 bits too; otherwise to 16
    keys: int
    values: int  # 8 or 12: they are summed over a whole context in one int32


BITS: dict[Weights, Bits] = {
    "int16": Bits(weights=16, keys=16, values=12),
    "int12": Bits(weights=12, keys=12, values=12),
    "int8": Bits(weights=8, keys=8, values=8),
}


class CacheLayout(NamedTuple):
    """A page holds, for each layer, every head's scales and keys, and then every head's values."""

    heads: int
    head_width: int  # padded to a multiple of 16
    key_bits: int
    value_bits: int
    key_bytes: int  # of one head, with its scales
    value_bytes: int  # of one head
    layer_bytes: int
    page_bytes: int


def cache_layout(config: Config, weights: Weights) -> CacheLayout:
    bits = BITS[weights]
    head_width = round_up(config.head_width, 16)
    key_bytes = SCALES_BYTES + PAGE * head_width * bits.keys // 8
    value_bytes = PAGE * head_width * bits.values // 8
    layer_bytes = config.heads * (key_bytes + value_bytes)
    # An odd number of cache lines: otherwise one head's pages would all compete for the same sets of the CPU's cache.
    page_bytes = config.layers * layer_bytes | CACHE_LINE
    return CacheLayout(
        config.heads, head_width, bits.keys, bits.values, key_bytes, value_bytes, layer_bytes, page_bytes
    )
