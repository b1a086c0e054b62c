"""The engine's plain twin: one sequence, a token at a time, with every option worked out from the whole history."""

import torch

from model import SamplingParams
from tests.engine.fake import EOS, VOCAB, logits_after

CONTEXT = 56
SLIDES_AT = 49
KEPT = 28


def edited(logits, window, tokens, params):
    logits = logits.clone()
    for token, bias in params.logit_bias.items():
        logits[token] += bias
    for token in set(window):
        logits[token] *= params.repetition_penalty if logits[token] < 0 else 1 / params.repetition_penalty
    output = tokens[-len(window) :]
    for token in set(output):
        logits[token] -= params.presence_penalty + params.frequency_penalty * output.count(token)

    banned = {EOS, *params.stop_token_ids} if len(tokens) < params.min_tokens else set()
    if size := params.no_repeat_ngram_size:
        ngrams = [window[start : start + size] for start in range(len(window) - size + 1)]
        banned |= {ngram[-1] for ngram in ngrams if ngram[:-1] == window[len(window) - size + 1 :]}
    allowed = set(params.allowed_token_ids or range(VOCAB))
    logits[list(set(range(VOCAB)) - ((allowed - banned) or allowed))] = -torch.inf
    return logits


def generate(prompt, **options):
    """The tokens, the ending, and each token's log-probability."""
    params = SamplingParams(**options)
    window = list(prompt)
    tokens = []
    logprobs = []
    while len(tokens) < params.max_tokens:
        if params.sliding_window and len(window) >= SLIDES_AT:
            window = window[-KEPT:]
        if len(window) == CONTEXT:
            break
        logits = logits_after(window)
        token = int(edited(logits, window, tokens, params).argmax())
        window.append(token)
        tokens.append(token)
        logprobs.append(float(logits.log_softmax(0)[token]))
        if token == EOS and not params.ignore_eos:
            return tokens, "eos", logprobs
    return tokens, "length", logprobs


def score(prompt, **options):
    """Each token but the first. A prompt that slides is read in windows that overlap by half."""
    params = SamplingParams(**options)
    slides = len(prompt) > CONTEXT or (params.sliding_window and params.max_tokens and len(prompt) >= SLIDES_AT)
    stride = SLIDES_AT // 2
    logprobs = []
    for position in range(1, len(prompt)):
        start = max(0, (position - SLIDES_AT) // stride + 1) * stride if slides else 0
        logprobs.append(float(logits_after(prompt[start:position]).log_softmax(0)[prompt[position]]))
    return logprobs
