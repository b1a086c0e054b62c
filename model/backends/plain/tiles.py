"""How a step is cut into tiles of fixed shapes. This is NumPy on the host: nothing here looks at the device."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from model.backends.step import Step, cache_entries, round_up

Indices = NDArray[np.int64]

FEWEST_KEYS = 64


class TileSizes(NamedTuple):
    rows: int  # in a matrix product
    queries: int  # positions of one sequence that attend together; divides FEWEST_KEYS
    keys: int  # read by one call of attention, over all its tiles
    draws: int  # rows of logits that are filtered together


CPU_TILES = TileSizes(rows=16, queries=8, keys=512, draws=4)  # padding costs arithmetic
GPU_TILES = TileSizes(rows=64, queries=16, keys=4096, draws=16)  # a call costs more than its padding


def pad(indices: NDArray[np.integer], multiple: int) -> Indices:
    """Repeats the last entry until there is a whole number of tiles."""
    count = len(indices)
    return indices[np.minimum(np.arange(round_up(count, multiple)), count - 1)].astype(np.int64)


class QueryTiles(NamedTuple):
    """Tiles that read the same number of keys."""

    per_call: int
    rows: Indices  # [tiles, queries]: each query's row in the step
    positions: Indices  # [tiles, queries]
    entries: Indices  # [tiles, keys]: each key's entry in the cache


def query_tiles(step: Step, sizes: TileSizes) -> tuple[list[QueryTiles], Indices]:
    """Returns the tiles of attention, and the place of each row of the step among all their queries.

    A row's place in its tile, and the number of keys that the tile reads, depend on the row's position alone.
    """
    places = step.positions.astype(np.int64) % sizes.queries
    begins_tile = places == 0
    begins_tile[0] = True
    begins_tile[1:] |= step.slots[1:] != step.slots[:-1]
    first_rows = begins_tile.nonzero()[0]
    last_rows = np.append(first_rows[1:], len(places)) - 1

    # A place that the step does not fill repeats the nearest row, and keys past the last row repeat its key.
    rows = (first_rows - places[first_rows])[:, None] + np.arange(sizes.queries)
    rows = rows.clip(first_rows[:, None], last_rows[:, None])
    last_positions = step.positions[last_rows]
    key_counts = np.array([max(FEWEST_KEYS, 1 << last.bit_length()) for last in last_positions.tolist()])

    groups = []
    tile_order = np.empty(len(first_rows), np.int64)
    tiles_so_far = 0
    for key_count in np.unique(key_counts).tolist():
        per_call = max(1, sizes.keys // key_count)
        tiles = (key_counts == key_count).nonzero()[0]
        tile_order[tiles] = tiles_so_far + np.arange(len(tiles))
        tiles = pad(tiles, per_call)
        tiles_so_far += len(tiles)
        key_positions = np.minimum(np.arange(key_count), last_positions[tiles, None])
        entries = cache_entries(step.page_table, step.slots[first_rows[tiles], None], key_positions)
        positions = step.positions[rows[tiles]]
        groups.append(QueryTiles(per_call, rows[tiles], positions.astype(np.int64), entries.astype(np.int64)))
    tile_of_row = begins_tile.cumsum() - 1
    return groups, tile_order[tile_of_row] * sizes.queries + places
