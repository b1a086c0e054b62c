"""What the host tells the card about a step, packed so that it travels in one copy."""

import math
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from model.backends.cuda.attention import TILE_ROWS
from model.backends.staging import Event, pinned_bytes
from model.backends.step import Step, cache_entries, pages_for

Fields = dict[str, tuple[torch.dtype, tuple[int, ...]]]

ALIGNMENT = 16  # Triton compiles a kernel anew for a pointer that is not aligned to this many bytes


def _fields(rows: int, picks: int, tiles: int, pages: int) -> Fields:
    return {
        "row_count": (torch.int32, (1,)),
        "pick_count": (torch.int32, (1,)),
        "draw_count": (torch.int32, (1,)),
        "fused_draw_count": (torch.int32, (1,)),  # the draws made in the forward pass's own graph: all or none
        "tokens": (torch.int32, (rows,)),
        "positions": (torch.int32, (rows,)),
        "slots": (torch.int32, (rows,)),
        "entries": (torch.int32, (rows,)),
        "tile_firsts": (torch.int32, (tiles,)),
        "tile_heights": (torch.int32, (tiles,)),
        "tile_pages": (torch.int32, (tiles, pages)),
        "picks": (torch.int32, (picks,)),
        "keys": (torch.int64, (picks,)),
        "temperatures": (torch.float32, (picks,)),
        "top_ks": (torch.int32, (picks,)),
        "top_ps": (torch.float32, (picks,)),
        "min_ps": (torch.float32, (picks,)),
        "typical_ps": (torch.float32, (picks,)),
    }


def _spans(fields: Fields) -> list[int]:
    sizes = (dtype.itemsize * math.prod(shape) for dtype, shape in fields.values())
    return [size + -size % ALIGNMENT for size in sizes]


def _views(buffer: Tensor, fields: Fields) -> dict[str, Tensor]:
    parts = zip(fields.items(), buffer.split_with_sizes(_spans(fields)), strict=True)
    return {name: part.view(dtype)[: math.prod(shape)].view(shape) for (name, (dtype, shape)), part in parts}


class HostBuffer(NamedTuple):
    pinned: Tensor
    arrays: SimpleNamespace  # a NumPy view for each field
    copied: Event


class StepInputs:
    """A step of up to `rows` rows and `picks` picks, at fixed addresses on the card.

    The counts travel with the step, so one graph serves all such steps.
    """

    def __init__(self, rows: int, picks: int, slots: int, context: int, device: torch.device) -> None:
        self.rows = rows
        self.picks = picks
        tiles = min(rows, rows // TILE_ROWS + slots)  # each sequence ends with at most one tile that is not full
        fields = _fields(rows, picks, tiles, pages_for(context))
        size = sum(_spans(fields))
        self._buffer = torch.zeros(size, dtype=torch.uint8, device=device)
        self.on_device = SimpleNamespace(**_views(self._buffer, fields))

        def host_buffer() -> HostBuffer:
            pinned = pinned_bytes(size, device)
            arrays = {name: view.numpy() for name, view in _views(pinned, fields).items()}
            return HostBuffer(pinned, SimpleNamespace(**arrays), Event(device))

        # One can be filled while the other's copy is still queued.
        self._host_buffers = [host_buffer(), host_buffer()]

    def send(self, step: Step, fuse_draws: bool) -> None:
        """Queues the step's copy to the card."""
        self._host_buffers.reverse()
        pinned, arrays, copied = self._host_buffers[0]
        copied.wait()  # a queued copy reads the buffer only when its turn comes

        rows = len(step.tokens)
        arrays.row_count[0] = rows
        arrays.tokens[:rows] = step.tokens
        arrays.positions[:rows] = step.positions
        arrays.slots[:rows] = step.slots
        arrays.entries[:rows] = cache_entries(step.page_table, step.slots, step.positions)

        firsts, heights = step.tiles(TILE_ROWS)
        tiles = len(firsts)
        arrays.tile_firsts[:tiles] = firsts
        arrays.tile_heights[:tiles] = heights
        arrays.tile_heights[tiles:] = 0
        arrays.tile_pages[:tiles] = step.page_table.take(step.slots.take(firsts), axis=0)

        picks = len(step.picks)
        arrays.pick_count[0] = picks
        arrays.picks[:picks] = step.picks

        draws = len(step.draws)
        arrays.draw_count[0] = draws
        arrays.fused_draw_count[0] = draws if fuse_draws else 0
        arrays.keys[:draws] = step.draws.keys
        arrays.temperatures[:draws] = step.draws.temperatures
        arrays.top_ks[:draws] = step.draws.top_ks
        arrays.top_ps[:draws] = step.draws.top_ps
        arrays.min_ps[:draws] = step.draws.min_ps
        arrays.typical_ps[:draws] = step.draws.typical_ps

        self._buffer.copy_(pinned, non_blocking=True)
        copied.record()
