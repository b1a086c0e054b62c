from unittest.mock import patch

import numpy as np
import pytest
import torch

from model.backends.staging import Staging
from model.engine.constraints import bitmask_of
from model.engine.logits_processors.edits import LogitEdits


@pytest.mark.parametrize("as_on_a_cpu", [True, False])
def test_masks_hold_and_bans_are_lifted_only_where_they_would_leave_nothing(as_on_a_cpu):
    logits = torch.ones(4, 16)[:, :11]  # with padding between the rows, as a back end has
    edits = LogitEdits(logits, Staging(logits.device))
    edits.allow_only(np.array([3, 0]), [bitmask_of([10, 2], 11), bitmask_of([7, 8], 11)])
    edits.ban(np.array([0, 1, 3, 3]), np.array([7, 0, 2, 10], np.int32))
    with patch.object(torch.Tensor, "is_cpu", as_on_a_cpu, create=True):
        edits.apply_bans()
    kept = [row.eq(1).nonzero()[:, 0].tolist() for row in logits]
    assert kept == [[8], list(range(1, 11)), list(range(11)), [2, 10]]
    assert set(logits.flatten().tolist()) == {1, -torch.inf}
