"""Steps built by hand, for the tests of the back ends."""

import numpy as np
import torch

from model.backends.step import Draws, Step, pages_for
from model.networks.config import Config
from model.networks.gpt2 import GPT


def random_network(seed=0, **shape):
    """Every parameter is random, biases and norms too, so that a kernel cannot ignore one unnoticed."""
    torch.manual_seed(seed)
    network = GPT(Config(**shape)).eval().requires_grad_(False)
    for parameter in network.parameters():
        parameter += torch.randn_like(parameter) * (0.1 if parameter.ndim == 1 else parameter.shape[1] ** -0.5)
    return network


def draws(keys, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, typical_p=1.0):
    """Each filter is one value for all draws, or a list with one value each."""
    filters = [(temperature, np.float32), (top_k, np.int32)] + [(p, np.float32) for p in (top_p, min_p, typical_p)]
    return Draws(np.array(keys, np.int64), *(np.full(len(keys), value, dtype) for value, dtype in filters))


def page_table(slots, context):
    """Gives every slot a whole context of pages, scattered over the cache."""
    return np.random.default_rng(0).permutation(slots * pages_for(context)).astype(np.int32).reshape(slots, -1)


def step(table, *chunks, picks=None, draw=None):
    """A chunk is (slot, first position, tokens). All rows are picked unless `picks` says otherwise."""
    rows = [(token, start + i, slot) for slot, start, tokens in chunks for i, token in enumerate(tokens)]
    tokens, positions, slots = np.array(rows, np.int32).T.copy()
    picks = np.array(range(len(rows)) if picks is None else picks, np.int32)
    return Step(tokens, positions, slots, table, picks, draws([]) if draw is None else draw)
