"""`LLM.score` against a length-sorted, batched loop over transformers in fp32, on sentences and on a long document."""

import math
from functools import partial
from typing import Any

import torch
from transformers import AutoTokenizer, GPT2LMHeadModel

from benchmarks.common import PROSE, SENTENCES, Table, medians
from model import LLM
from model.engine.windows import overlapping_spans
from model.hub import REPOSITORIES

BATCH_SIZE = 32
WORKLOADS = {"128 sentences": SENTENCES[:128], "A long document": [PROSE[:8000]]}


@torch.inference_mode()
def score_with_transformers(network: Any, tokenizer: Any, texts: list[str]) -> float:
    """The total log-probability. It reads a long text in our windows, and makes logits only where they are needed."""
    windows = []
    for ids in tokenizer(texts, verbose=False)["input_ids"]:
        ids = [tokenizer.eos_token_id, *ids]
        spans = overlapping_spans(len(ids), network.config.n_positions)
        windows += [(torch.tensor(ids[span.start : span.end]), span.first_scored - span.start) for span in spans]
    windows.sort(key=lambda window: len(window[0]))
    batch_size = BATCH_SIZE if len(windows[-1][0]) < 256 else 1  # one long window fills the cores
    total = 0.0
    for first in range(0, len(windows), batch_size):
        rows, first_scored = zip(*windows[first : first + batch_size], strict=True)
        ids = torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True, padding_value=-100)
        targets = ids[:, min(first_scored) :]
        logits = network(ids[:, :-1].clamp(min=0), use_cache=False, logits_to_keep=targets.shape[1]).logits
        total -= float(torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum"))
    return total


def run() -> Table:
    yield ["Tokens a second", "Tokens", "transformers", "Ours", "With `int8`"]
    network = GPT2LMHeadModel.from_pretrained(REPOSITORIES["gpt2"])
    tokenizer = AutoTokenizer.from_pretrained(REPOSITORIES["gpt2"])
    # With no prefix cache, so that a later round gains nothing from an earlier one.
    with LLM("gpt2", prefix_tokens=0) as usual, LLM("gpt2", prefix_tokens=0, weights="int8") as int8:
        for name, texts in WORKLOADS.items():
            scores = usual.score(texts, progress=False)
            totals = []
            theirs, *ours = medians(
                lambda: totals.append(score_with_transformers(network, tokenizer, texts)),  # noqa: B023 (called at once)
                partial(usual.score, texts, progress=False),
                partial(int8.score, texts, progress=False),
            )
            if not math.isclose(totals[0], sum(score.logprob for score in scores), rel_tol=1e-3):
                raise AssertionError(f"The two sides disagree on {name}.")
            tokens = sum(score.token_count for score in scores)
            speeds = [f"{tokens / seconds:,.0f} ({theirs / seconds:.1f}x)" for seconds in ours]
            yield [name, f"{tokens:,}", f"{tokens / theirs:,.0f}", *speeds]
