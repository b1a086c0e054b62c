"""Moves a step's small arrays between the host and the device, without making the host wait."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

FIRST_BYTES = 1 << 20
ALIGNMENT = 64
NUMPY_TYPES = {torch.int32: np.int32, torch.int64: np.int64, torch.float32: np.float32}


class Staging:
    """A reusable buffer of pinned memory. A copy from ordinary memory would wait for all the work queued before it.

    One round of use is: any number of `upload` and `download` calls, `mark`, and later `wait`.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.event = None if device.type == "cpu" else torch.Event(device)
        self._buffer = self._allocate(FIRST_BYTES)
        self._outgrown: list[NDArray[np.uint8]] = []  # queued copies may still use these
        self._used = 0

    def upload(self, array: NDArray[Any]) -> Tensor:
        staged = self._take(array.shape, array.dtype)
        staged[...] = array
        return torch.from_numpy(staged).to(self.device, non_blocking=True)

    def download(self, tensor: Tensor) -> NDArray[Any]:
        """An array that holds the tensor's values from `wait` until the next round begins."""
        staged = self._take(tensor.shape, NUMPY_TYPES[tensor.dtype])
        torch.from_numpy(staged).copy_(tensor, non_blocking=True)
        return staged

    def mark(self) -> None:
        """Ends the round's copies."""
        if self.event is not None:
            self.event.record()

    def wait(self) -> None:
        """Waits until the device has done everything up to `mark`."""
        if self.event is not None:
            self.event.synchronize()
        self._outgrown.clear()
        self._used = 0

    def _take(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if self._used + size > len(self._buffer):
            self._outgrown.append(self._buffer)
            self._buffer = self._allocate(2 * (len(self._buffer) + size))
            self._used = 0
        array: NDArray[Any] = np.ndarray(shape, dtype, self._buffer, self._used)
        self._used += size + -size % ALIGNMENT
        return array

    def _allocate(self, size: int) -> NDArray[np.uint8]:
        return torch.empty(size, dtype=torch.uint8, pin_memory=self.device.type == "cuda").numpy()
