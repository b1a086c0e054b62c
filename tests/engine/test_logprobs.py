import torch

from model.engine.logprobs import top_tokens


def test_top_tokens_are_those_of_topk():
    values = torch.randn(5, 5003, generator=torch.Generator().manual_seed(0))
    values[0, -3:] += 9  # past the last whole group
    values[1, 100:130] += 9  # crowded into one
    for ours, theirs in zip(top_tokens(values, 20), values.topk(20), strict=True):
        assert torch.equal(ours, theirs)
