"""What the host tells the device about a step, packed so that it travels in one copy."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle
from types import SimpleNamespace

import torch
from torch import Tensor

from model.backends.cuda.attention import TILE_ROWS
from model.backends.step import PAGE, Step, pages_for

Field = tuple[torch.dtype, tuple[int, ...]]


def _pack(fields: dict[str, Field], device: torch.device, pinned: bool = False) -> tuple[Tensor, dict[str, Tensor]]:
    """A buffer of zeros, and a view of it for each field."""
    sizes = [dtype.itemsize * math.prod(shape) for dtype, shape in fields.values()]
    spans = [-(-size // 16) * 16 for size in sizes]  # Triton compiles anew for a pointer not aligned to 16 bytes
    buffer = torch.zeros(sum(spans), dtype=torch.uint8, device=device, pin_memory=pinned)
    parts = zip(fields.items(), sizes, buffer.split_with_sizes(spans), strict=True)
    return buffer, {name: part[:size].view(dtype).view(shape) for (name, (dtype, shape)), size, part in parts}


class Mailbox:
    """Named arrays at fixed addresses on the device, which the host can rewrite without waiting for the device."""

    def __init__(self, fields: dict[str, Field], device: torch.device) -> None:
        self._buffer, views = _pack(fields, device)
        self.on_device = SimpleNamespace(**views)
        on_card, drafts = device.type == "cuda", []
        for _ in range(2):  # one can be filled while the other's copy is still queued
            buffer, views = _pack(fields, torch.device("cpu"), pinned=on_card)
            arrays = SimpleNamespace(**{name: view.numpy() for name, view in views.items()})
            drafts.append((buffer, arrays, torch.cuda.Event() if on_card else None))  # type: ignore[no-untyped-call]
        self._drafts = cycle(drafts)

    @contextmanager
    def _sending(self) -> Iterator[SimpleNamespace]:
        """Yields NumPy arrays that hold an older message, then queues their copy on the current stream."""
        buffer, arrays, copied = next(self._drafts)
        if copied is not None:
            copied.synchronize()  # a queued copy reads the buffer only when its turn comes
        yield arrays
        self._buffer.copy_(buffer, non_blocking=True)
        if copied is not None:
            copied.record()


class Plan(Mailbox):
    """A step of up to `rows` rows and `picks` picks. The counts travel with it, so one graph serves all such steps."""

    def __init__(self, rows: int, picks: int, slots: int, context: int, device: torch.device) -> None:
        self.rows, self.picks = rows, picks
        tiles = min(rows, rows // TILE_ROWS + slots)  # each sequence ends with at most one tile that is not full
        shapes = {
            **dict.fromkeys(("row_count", "pick_count"), (1,)),
            **dict.fromkeys(("tokens", "positions", "slots", "entries"), (rows,)),
            **dict.fromkeys(("tile_firsts", "tile_heights"), (tiles,)),
            "tile_pages": (tiles, pages_for(context)),
            "picks": (picks,),
        }
        super().__init__({name: (torch.int32, shape) for name, shape in shapes.items()}, device)

    def send(self, step: Step) -> None:
        firsts, heights = step.tiles(TILE_ROWS)
        rows, picks, tiles = len(step.tokens), len(step.picks), len(firsts)
        with self._sending() as plan:
            plan.row_count[0], plan.pick_count[0] = rows, picks
            plan.tokens[:rows], plan.positions[:rows], plan.slots[:rows] = step.tokens, step.positions, step.slots
            plan.entries[:rows] = step.page_table[step.slots, step.positions // PAGE] * PAGE + step.positions % PAGE
            plan.tile_firsts[:tiles], plan.tile_heights[:tiles], plan.tile_heights[tiles:] = firsts, heights, 0
            plan.tile_pages[:tiles] = step.page_table[step.slots[firsts]]
            plan.picks[:picks] = step.picks


class DrawPlan(Mailbox):
    """A step's `Draws`, and the slot that each is for."""

    def __init__(self, draws: int, device: torch.device) -> None:
        dtypes = {
            "keys": torch.int64,
            **dict.fromkeys(("slots", "top_ks"), torch.int32),
            **dict.fromkeys(("temperatures", "top_ps", "min_ps", "typical_ps"), torch.float32),
        }
        super().__init__({name: (dtype, (draws,)) for name, dtype in dtypes.items()}, device)

    def send(self, step: Step) -> None:
        count = len(step.draws)
        with self._sending() as plan:
            plan.slots[:count] = step.slots[step.picks[:count]]
            for name, values in vars(step.draws).items():
                getattr(plan, name)[:count] = values
