"""Copies of a network for a back end's own use."""

from collections.abc import Callable
from operator import attrgetter
from typing import TypeVar, cast

from torch import Tensor, nn

from model.checkpoints.assemble import skeleton
from model.networks.bigram import Bigram
from model.networks.gpt2 import GPT

Network = TypeVar("Network", bound=GPT | Bigram)


def convert_network(network: Network, convert: Callable[[Tensor], Tensor]) -> Network:
    """A new network in eval mode, whose parameters are `convert` of the given one's. Tied parameters stay tied.

    Nothing else carries over, so hooks, gradients and a training run's settings stay with the caller.
    """
    copy = skeleton(GPT, network.config) if isinstance(network, GPT) else skeleton(Bigram, network.config)
    converted: dict[Tensor, nn.Parameter] = {}
    for name, _ in list(copy.named_parameters(remove_duplicate=False)):
        source = attrgetter(name)(network)
        if source not in converted:
            converted[source] = nn.Parameter(convert(source).detach(), requires_grad=False)
        module, _, attribute = name.rpartition(".")
        setattr(copy.get_submodule(module), attribute, converted[source])
    return cast(Network, copy.eval())
