"""A stand-in for a CUDA stream that is as late as a real one may be: nothing runs until an event is waited for.

CPU tensors play the card's. An operation's result holds nonsense until its turn comes, and its inputs are read only
then. So the host gets wrong answers if it reads too early, or reuses a buffer too soon.
"""

from collections import deque

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from model.backends import staging
from model.backends.cuda import inputs

aten = torch.ops.aten
WAITS_FOR_THE_CARD = {aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default}


class DeferredStream(TorchDispatchMode):
    """Make it before the back end, and enter it for the steps. Outside it, everything runs at once."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.log = []  # the name of each piece of work, in the order of the queue
        self.queue = deque()
        self.entered = False
        self.pinned = []
        allocate_pinned = staging.pinned_bytes

        def pinned_bytes(size, device):
            with _disable_current_modes():
                self.pinned.append(allocate_pinned(size, device))
            return self.pinned[-1]

        monkeypatch.setattr(staging, "pinned_bytes", pinned_bytes)
        monkeypatch.setattr(inputs, "pinned_bytes", pinned_bytes)
        monkeypatch.setattr(staging.Event, "record", lambda event: setattr(event, "place", len(self.log)))
        monkeypatch.setattr(staging.Event, "wait", lambda event: self.run_until(getattr(event, "place", 0)))

    def __enter__(self):
        self.entered = True
        return super().__enter__()

    def __exit__(self, *error):
        self.entered = False
        super().__exit__(*error)
        self.run_until(len(self.log))

    def launch(self, name, work):
        if not self.entered:
            work()
            return
        self.log.append(name)
        self.queue.append(work)

    def run_until(self, place):
        with _disable_current_modes():
            while len(self.log) - len(self.queue) < min(place, len(self.log)):
                self.queue.popleft()()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert operation not in WAITS_FOR_THE_CARD, f"{operation} makes the host wait for the card"
        if operation is aten.lift_fresh.default:  # a tensor made of the host's data
            assert args[0].ndim == 0 or self._is_pinned(args[0]), "a copy from pageable memory makes the host wait"
        if operation.is_view or not any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(args)):
            return operation(*args, **kwargs)
        if operation._schema.is_mutable:
            self.launch(operation.__name__, lambda: operation(*args, **kwargs))
            return kwargs.get("out", args[0])

        # A trial on harmless inputs gives results of the right shapes.
        harmless = torch.ones_like if operation is aten.remainder.Tensor else torch.zeros_like
        results = operation(
            *tree_map_only(torch.Tensor, harmless, args), **tree_map_only(torch.Tensor, harmless, kwargs)
        )
        for result in tree_leaves(results):
            result.fill_(torch.nan if result.is_floating_point() else -77)

        def work():
            for result, real in zip(tree_leaves(results), tree_leaves(operation(*args, **kwargs)), strict=True):
                result.copy_(real)

        self.launch(operation.__name__, work)
        return results

    def _is_pinned(self, tensor):
        inside = (0 <= tensor.data_ptr() - buffer.data_ptr() < len(buffer) for buffer in self.pinned)
        return not tensor.numel() or any(inside)
