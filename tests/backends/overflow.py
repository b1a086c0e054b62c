"""What every back end owes a row that is not finite."""

import torch

from model.backends.step import LAST_DRAWN, NOT_FINITE
from tests.steps import draws, random_network, step

BAD_TOKEN = 9


def network_with_a_bad_token(**shape):
    network = random_network(**shape, tied_head=False)
    network.wte.weight[BAD_TOKEN, 3] = torch.inf
    return network


def assert_overflow_is_contained(backend, table):
    """Needs three slots. The bad row shares its tile with earlier rows, and its step with another sequence."""
    clean = backend.forward(step(table, (0, 0, [1, 2, 3]), (1, 0, [4, 5]))).to("cpu", copy=True)
    batch = step(
        table, (0, 0, [1, 2, 3, BAD_TOKEN, 6]), (1, 0, [4, 5]), picks=[4, 6, 3, 0, 1, 2, 5], draw=draws([1, 2])
    )
    batch.wants_residuals = True
    logits = backend.forward(batch).to("cpu", copy=True)
    assert torch.equal(logits[[3, 4, 5, 6, 1]], clean)
    assert logits[[0, 2]].isnan().any(1).all()
    assert backend.residuals(batch).isfinite().all(1).tolist() == [True, True, True, False, False, True, True]
    spoiled, innocent = backend.draw(batch).tolist()
    assert spoiled == NOT_FINITE
    assert 0 <= innocent < logits.shape[1]

    following = step(table, (0, 5, [LAST_DRAWN if backend.overlapped else 0]), draw=draws([3], temperature=0))
    assert backend.forward_and_draw(following).tolist() == [NOT_FINITE]

    backend.copy_page(int(table[0, 0]), int(table[2, 0]))  # a later request reuses the rows before the bad one
    assert torch.equal(backend.forward(step(table, (2, 2, [3]))).cpu(), clean[2:3])
