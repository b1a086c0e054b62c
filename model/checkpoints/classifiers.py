"""Finds a classification head: transformers' `score`, or the short `out_head` of Raschka's chapter 6."""

from typing import Any, NamedTuple

import tokenizers
import torch
from torch import Tensor

from model.checkpoints.folders import CONFIG
from model.checkpoints.layouts import Layout, SplitQKV
from model.errors import UserError
from model.files import Folder
from model.networks.classifier import Activation, Classifier
from model.tokenizers.vocabulary import Vocabulary, framing_ids
from model.validation import Count, checked

_SCORE = "score"
_OUT_HEAD = "out_head"
_ACTIVATIONS: dict[str, Activation] = {"regression": "none", "multi_label_classification": "sigmoid"}


class Head(NamedTuple):
    name: str
    weight: Tensor
    bias: Tensor | None


def take_head(layout: Layout) -> Head | None:
    """Removes it from the layout. What is left is a language model, whose own head may have to be its embedding."""
    embedding = layout.get("wte.weight")
    output = layout.get("lm_head.weight")
    if embedding is None or embedding.ndim != 2:
        return None
    if f"{_SCORE}.weight" in layout.tensors:
        name = _SCORE
    elif isinstance(layout, SplitQKV) and output is not None and output.ndim == 2 and 2 * len(output) < len(embedding):
        name = _OUT_HEAD
    else:
        return None
    head = Head(name, layout.tensors.pop(f"{name}.weight"), layout.tensors.pop(f"{name}.bias", None))
    layout.tensors.setdefault(layout.names("lm_head.weight")[0], embedding)
    return head


def classifier_of(head: Head, folders: list[Folder], vocabulary: Vocabulary | None, origin: str) -> Classifier:
    """`head` has been checked. The labels and the rest are read as transformers' pipeline reads them."""
    config = next((folder.json(CONFIG) for folder in folders if folder.has(CONFIG)), {})
    classes = len(head.weight)
    weight = head.weight.contiguous().numpy().tobytes()
    bias = (torch.zeros(classes) if head.bias is None else head.bias).tolist()
    labels = _labels(config, classes, origin)
    usual: Activation = "sigmoid" if classes == 1 else "softmax"
    if head.name == _OUT_HEAD:  # it was trained on the last of a fixed number of tokens, padding included
        length = config.get("input_length")
        if length is not None:
            checked("input_length", length, Count)
        return Classifier(weight=weight, bias=bias, labels=labels, activation=usual, pads=True, input_length=length)
    pad_id = config.get("pad_token_id")
    return Classifier(
        weight=weight,
        bias=bias,
        labels=labels,
        activation=_ACTIVATIONS.get(str(config.get("problem_type")), usual),
        end_ids=[] if vocabulary is None else _end_ids(vocabulary),
        skipped_id=pad_id if isinstance(pad_id, int) else None,
    )


def _end_ids(vocabulary: Vocabulary) -> list[int]:
    _, after = framing_ids(tokenizers.Tokenizer.from_str(vocabulary.definition))
    return [index for index in after if index < vocabulary.size]


def _labels(config: dict[str, Any], classes: int, origin: str) -> list[str]:
    numbers = list(map(str, range(classes)))
    names = config.get("id2label") or {number: f"LABEL_{number}" for number in numbers}
    if not isinstance(names, dict) or names.keys() != set(numbers):
        raise UserError(f"The id2label in the {CONFIG} of {origin} does not name its {classes} classes: correct it.")
    return [str(names[number]) for number in numbers]
