"""Small models with a character for a token, and what plain PyTorch makes of a text."""

import string

import torch

from model import Tokenizer
from model.tokenizers.vocabulary import Vocabulary
from tests.steps import random_network

TOKENIZER = Tokenizer(Vocabulary.of_characters(string.ascii_lowercase + " \n.!", eos_token="<eos>"))
SHAPE = {"vocab_size": TOKENIZER.size, "context": 32, "width": 32, "layers": 1, "heads": 1}


def small_network(**changes):
    return random_network(**SHAPE | changes)


def overflowing_network():
    """Its outputs are not finite from a "!" on."""
    network = small_network(tied_head=False)
    network.wte.weight[TOKENIZER.encode("!")] = 3e38
    return network


def logprobs_after(network, ids):
    """[tokens, vocabulary]: row i predicts the token after `ids[i]`. The network is ours or transformers'."""
    output = network(torch.tensor([ids]))
    return getattr(output, "logits", output)[0].double().log_softmax(1)


def token_logprobs(network, ids):
    """Of every token but the first."""
    return logprobs_after(network, ids[:-1])[range(len(ids) - 1), ids[1:]].tolist()
