"""The check at start-up: does this back end give the right answers on this machine, in every size of step?"""

import numpy as np
import torch
from torch import Tensor

from model.backends.base import Backend
from model.backends.step import LAST_DRAWN, NOT_FINITE, PAGE, Capacity, Draws, Ints, Step, pages_for
from model.errors import UserError
from model.networks.bigram import Bigram
from model.networks.gpt2 import GPT

KL_LIMIT = 0.02  # it tells a broken kernel from rounding; `gpt2-server check` measures the rounding
PIECE = 16  # tokens: the smallest bucket


def mean_kl(exact: Tensor, logits: Tensor) -> float:
    """The mean Kullback-Leibler divergence, in nats, of rows of logits from the exact ones."""
    exact = exact.cpu().double().log_softmax(-1)
    logits = logits.cpu().double().log_softmax(-1)
    return float((exact.exp() * (exact - logits)).sum(-1).mean())


def lone_step(tokens: list[int], start: int, context: int) -> Step:
    """A piece of one sequence, kept in the cache's first pages. Every row is picked; the first draws greedily."""
    rows = np.arange(len(tokens), dtype=np.int32)
    table = np.arange(pages_for(context), dtype=np.int32)[None]
    return Step(np.array(tokens, np.int32), start + rows, 0 * rows, table, rows, Draws.greedy(1))


def logits_in_pieces(backend: Backend, tokens: list[int], size: int, context: int) -> Tensor:
    """Runs one sequence in steps of `size` tokens, and returns all its logits on the CPU."""
    steps = (lone_step(tokens[start : start + size], start, context) for start in range(0, len(tokens), size))
    return torch.cat([backend.forward(step).to("cpu", copy=True) for step in steps])


def probe(backend: Backend, network: GPT | Bigram, capacity: Capacity) -> bool:
    """Raises UserError for a wrong answer. Returns whether steps of all sizes gave the very same bits.

    `network` is the reference, in fp32 on the CPU. The text reaches into a second page and a second block of keys.
    """
    context = network.config.context
    text = (464 + 257 * np.arange(min(context, capacity.pages * PAGE), dtype=np.int32)) % capacity.vocab_size
    exact = _finite_logits(network, text[: backend.key_block + 4])[:, : capacity.vocab_size]
    if not len(exact):
        return True  # the weights themselves overflow, and each request that meets that is told so
    piece = min(PIECE, capacity.rows, capacity.picks)
    logits = logits_in_pieces(backend, text[: len(exact)].tolist(), piece, context)
    _require_close(exact, logits)

    same_bits = True
    for number, rows in enumerate((1, *backend.buckets)):
        # Other pages each time, or the keys left by the step before would cover for keys that were never stored.
        pages = (np.arange(pages_for(context), dtype=np.int32) + number + 1) % capacity.pages
        step = _filled_step(rows, text, len(exact), pages, capacity)
        expected = logits[step.positions[step.picks]]
        found = backend.forward(step).to("cpu", copy=True)
        if not torch.equal(found, expected):
            _require_close(expected, found)
            same_bits = False
        _check_logprobs(backend, found)
        _check_draw(backend.draw(step), found[0])
        _check_draw(backend.forward_and_draw(step), found[0])
    if backend.overlapped and len(exact) > 1:
        _check_last_drawn(backend, int(text[0]), context)
    return same_bits


def _finite_logits(network: GPT | Bigram, tokens: Ints) -> Tensor:
    """The network's logits for these tokens, or for a start of them if it overflows."""
    logits: Tensor = network(torch.from_numpy(tokens)[None].long())[0]
    if logits.isfinite().all():
        return logits
    return _finite_logits(network, tokens[: len(tokens) // 2]) if len(tokens) > 1 else logits[:0]


def _filled_step(rows: int, text: Ints, known: int, pages: Ints, capacity: Capacity) -> Step:
    """Enough copies of the text to fill `rows` rows, all in `pages`. The picks are among their first `known` tokens."""
    rows = min(rows, capacity.rows, capacity.slots * len(text))
    length = max(known, -(-rows // capacity.slots))
    slots, positions = np.divmod(np.arange(rows, dtype=np.int32), length)
    candidates = np.flatnonzero(positions < known).astype(np.int32)
    picks = candidates[np.linspace(len(candidates) - 1, 0, min(len(candidates), capacity.picks)).astype(int)]

    draws = Draws.greedy(1)  # changed to take the sampler's long way to a known result
    draws.temperatures[0] = 1
    draws.top_ks[0] = min(1, capacity.vocab_size - 1)
    draws.typical_ps[0] = 0.5
    return Step(text[positions], positions, slots, np.tile(pages, (capacity.slots, 1)), picks, draws)


def _require_close(exact: Tensor, logits: Tensor) -> None:
    divergence = mean_kl(exact, logits)
    if not divergence < KL_LIMIT:
        raise UserError(f"The logits differ from plain PyTorch's (mean KL {divergence:.2g}).")


def _check_logprobs(backend: Backend, logits: Tensor) -> None:
    """Asks for every pick, so that the memory for a full step's log-probabilities is allocated before serving."""
    last = backend.logprobs(np.arange(len(logits), dtype=np.int32))[-1].cpu()
    if not torch.allclose(last, logits[-1].log_softmax(0), rtol=1e-3, atol=1e-2):
        raise UserError("The log-probabilities do not follow from the logits.")


def _check_draw(drawn: Tensor | Ints, logits: Tensor) -> None:
    token = int(drawn[0])
    if not (0 <= token < len(logits) and logits[token] == logits.max()):
        raise UserError("The sampler misses the likeliest token.")
    drawn[:] = NOT_FINITE  # so that it cannot pass for the next draw


def _check_last_drawn(backend: Backend, first_token: int, context: int) -> None:
    """The second step is queued before the host has seen the first one's token, as the engine does it."""
    drawn = torch.as_tensor(backend.forward_and_draw(lone_step([first_token], 0, context))).clone()
    fed_back = backend.forward(lone_step([LAST_DRAWN], 1, context)).clone()
    expected = backend.forward(lone_step([int(drawn)], 1, context))
    if not torch.allclose(fed_back, expected, rtol=0, atol=0, equal_nan=True):
        raise UserError("A drawn token does not reach the next step.")
