"""Moves a step's small arrays between the host and the device, without making the host wait."""

import math
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

FIRST_BYTES = 1 << 20
ALIGNMENT = 64


@cache
def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype


def pinned_bytes(size: int, device: torch.device) -> Tensor:
    """Zeroed host memory that `device` can copy to and from in the background. ROCm's devices are "cuda" too."""
    return torch.zeros(size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")


class Event:
    """A reusable mark in a device's queue of work. The CPU queues nothing, so there it does nothing."""

    def __init__(self, device: torch.device) -> None:
        self._event = None if device.type == "cpu" else torch.Event(device)
        self._index = device.index
        self._pending = False

    def record(self) -> None:
        if self._event is not None:
            # Without a stream it would go to this thread's current device, which may be another card.
            self._event.record(torch.accelerator.current_stream(self._index))
            self._pending = True

    def wait(self) -> None:
        """Returns once the device has done all that was queued before `record`."""
        if self._pending and self._event is not None:
            self._event.synchronize()
            self._pending = False


class Staging:
    """A reusable buffer of pinned memory. A copy from ordinary memory would wait for all the work queued before it.

    One round of use is: any number of `upload` and `download` calls, `mark`, and later `wait`.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._event = Event(device)
        self._buffer = pinned_bytes(FIRST_BYTES, device).numpy()
        self._outgrown: list[NDArray[np.uint8]] = []  # queued copies may still use these
        self._used = 0

    def __del__(self) -> None:
        """PyTorch does not know of the copies that are queued to this memory, and would hand it out again."""
        with suppress(RuntimeError):  # a device that has failed makes no more copies
            self._event.wait()

    def upload(self, array: NDArray[Any]) -> Tensor:
        """A tensor on the device that holds the array's values, for work that is queued in this round."""
        staged = self._take(array.shape, array.dtype)
        staged[...] = array
        return torch.from_numpy(staged).to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> NDArray[Any]:
        """An array that holds the tensor's values from `wait` until the next round begins."""
        staged = self._take(tensor.shape, _numpy_dtype(tensor.dtype))
        torch.from_numpy(staged).copy_(tensor, non_blocking=True)
        return staged

    def mark(self) -> None:
        """Ends the round's copies."""
        self._event.record()

    def wait(self) -> None:
        """Waits until the device has done everything up to `mark`."""
        self._event.wait()
        self._outgrown.clear()
        self._used = 0

    def _take(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        size = math.prod(shape) * dtype.itemsize
        if self._used + size > len(self._buffer):
            self._outgrown.append(self._buffer)
            self._buffer = pinned_bytes(2 * (len(self._buffer) + size), self.device).numpy()
            self._used = 0
        array: NDArray[Any] = np.ndarray(shape, dtype, self._buffer, self._used)
        self._used += size + -size % ALIGNMENT
        return array


class Uploader:
    """A back end's own uploads. Two buffers take turns, so one is filled while the other's copies are still queued."""

    def __init__(self, device: torch.device) -> None:
        self._current = Staging(device)
        self._previous = Staging(device)

    def next_round(self) -> None:
        """Waits for the round before the last. The engine has seen that step's results, so it is already over."""
        self._current.mark()
        self._current, self._previous = self._previous, self._current
        self._current.wait()

    def upload(self, array: NDArray[Any]) -> Tensor:
        return self._current.upload(array)
