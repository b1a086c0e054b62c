"""After warming up, even the heaviest step needs no operation and no memory that the engine has not used before."""

import random

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from model.backends import staging
from model.backends.plain import PlainBackend
from model.backends.step import Capacity
from model.engine.warm_up import warm_up
from tests.engine.rig import Rig
from tests.steps import random_network

CAPACITY = Capacity(slots=4, rows=64, picks=32, pages=16, vocab_size=2000)
CONTEXT = 64


class LargestResults(TorchDispatchMode):
    """The bytes in each operation's largest result."""

    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        results = operation(*args, **kwargs or {})
        if not operation.is_view:
            size = sum(result.nbytes for result in tree_leaves(results) if isinstance(result, torch.Tensor))
            self.sizes[operation] = max(size, self.sizes.get(operation, 0))
        return results


def test_scoring_and_editing_need_nothing_new(monkeypatch):
    monkeypatch.setattr(staging, "FIRST_BYTES", 64)
    network = random_network(vocab_size=CAPACITY.vocab_size, context=CONTEXT, width=16, layers=0, heads=1)
    rig = Rig(PlainBackend(network, CAPACITY, "cpu"), CAPACITY, CONTEXT, end_ids=(3,))
    with LargestResults() as warming:
        for own in rig.engine.stagings:
            warm_up(rig.backend, own, CAPACITY, CONTEXT)
    buffers = {id(own._buffer) for own in rig.engine.stagings}

    options = {"repetition_penalty": 1.5, "presence_penalty": 1, "min_tokens": 3, "logprobs": 5, "echo": True}
    for seed in range(CAPACITY.slots):
        rig.submit(random.Random(seed).sample(range(CAPACITY.vocab_size), 60), max_tokens=3, **options)
    with LargestResults() as serving:
        rig.finish()

    assert {id(own._buffer) for own in rig.engine.stagings} == buffers
    assert serving.sizes.keys() <= warming.sizes.keys()
    aten = torch.ops.aten
    for operation in (aten._log_softmax.default, aten.index_select.default, aten.topk.default, aten.amax.default):
        assert serving.sizes[operation] <= warming.sizes[operation], operation
