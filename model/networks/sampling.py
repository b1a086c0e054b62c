"""Sampling in plain PyTorch: the twin of the kernels' samplers."""

import torch
from torch import Tensor

WHOLE = 2**40  # probabilities are added up as integers: on CUDA, a running sum of floats differs from run to run


def _keep_best(scaled: Tensor, merit: Tensor, mass: float) -> Tensor:
    """Keeps tokens, in order of merit, until they hold this much of the probability."""
    ordered, order = merit.sort(descending=True)
    shares = (scaled.softmax(-1).gather(-1, order) * WHOLE).long()
    last_kept = (shares.cumsum(-1)[..., :-1] < round(mass * WHOLE)).sum(-1, keepdim=True)
    return scaled.masked_fill(merit < ordered.gather(-1, last_kept), -torch.inf)


def filtered(
    logits: Tensor, temperature: float, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0, typical_p: float = 1.0
) -> Tensor:
    """Logits [..., V] after the temperature and each filter in turn, with -inf for the tokens that were dropped."""
    limits = torch.finfo(logits.dtype)
    divisor = min(max(temperature, limits.tiny), limits.max)  # rounded to 0 or infinity, it would give NaN
    scaled = (logits - logits.amax(-1, keepdim=True)) / divisor
    if 0 < top_k < scaled.shape[-1]:
        scaled = scaled.masked_fill(scaled < scaled.topk(top_k).values[..., -1:], -torch.inf)
    if top_p < 1:
        scaled = _keep_best(scaled, scaled, top_p)
    if min_p > 0:
        scaled = scaled.masked_fill(scaled.exp() < min_p, -torch.inf)
    if typical_p < 1:  # a token is the more typical, the closer its surprise is to the entropy
        mean = (scaled.softmax(-1) * scaled).nansum(-1, keepdim=True)
        scaled = _keep_best(scaled, -(scaled - mean).abs(), typical_p)
    return scaled


def sample(
    logits: Tensor,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    typical_p: float = 1.0,
    generator: torch.Generator | None = None,
) -> Tensor:
    """One token [B] for each row of logits [B, V]. Temperature 0 takes the likeliest."""
    if temperature == 0:
        return logits.argmax(-1)
    probabilities = filtered(logits, temperature, top_k, top_p, min_p, typical_p).softmax(-1)
    return torch.multinomial(probabilities, 1, generator=generator)[:, 0]
