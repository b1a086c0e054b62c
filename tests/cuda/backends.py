from model.backends.cuda.backend import CudaBackend
from model.backends.step import Capacity
from tests.steps import page_table

TINY = {"vocab_size": 65, "context": 100, "width": 32, "layers": 1, "heads": 2}


def capacity_for(network, slots=3, rows=32, **rest):
    """Returns a capacity with a whole context of pages for every slot, and their table."""
    table = page_table(slots, network.config.context)
    defaults = {"picks": rows, "pages": table.size, "vocab_size": network.config.vocab_size}
    return Capacity(slots=slots, rows=rows, **defaults | rest), table


def build(network, device, **limits):
    capacity, table = capacity_for(network, **limits)
    return CudaBackend(network, capacity, device), table
