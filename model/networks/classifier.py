"""A classification head, and how its texts were prepared in training. Importing this does not import torch."""

from typing import Literal

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from model.errors import UserError

Activation = Literal["softmax", "sigmoid", "none"]


class Classifier(Struct, frozen=True, kw_only=True):
    """A linear layer on the last norm's output at a text's last token. It can travel between processes."""

    weight: bytes  # fp32 [classes, width]
    bias: list[float]
    labels: list[str]
    activation: Activation = "softmax"
    end_ids: list[int] = []  # what the tokenizer puts after a text
    skipped_id: int | None = None  # padding, which transformers passes over in finding the last token
    pads: bool = False  # its kind may have been trained on the last token of the padding
    input_length: int | None = 0  # every text is then padded or cut to this. 0 if it is not; None if that is not known

    def __repr__(self) -> str:
        return f"<Classifier of {len(self.labels)} classes>"

    def logits(self, output: NDArray[np.float64]) -> NDArray[np.float64]:
        weight = np.frombuffer(self.weight, np.float32).reshape(len(self.bias), -1)
        logits: NDArray[np.float64] = (weight * output).sum(1) + self.bias
        return logits

    def probabilities(self, logits: NDArray[np.float64]) -> NDArray[np.float64]:
        if self.activation == "none":
            return logits
        log_total = np.logaddexp.reduce(logits) if self.activation == "softmax" else np.logaddexp(0, logits)
        probabilities: NDArray[np.float64] = np.exp(logits - log_total)
        return probabilities

    def completed(self, labels: list[str] | None, input_length: int | None, context: int) -> "Classifier":
        """With what the user has said about it."""
        if labels and len(labels) != len(self.labels):
            raise UserError(f"This classifier has {len(self.labels)} classes: give that many `labels`, in order.")
        if input_length is None:
            input_length = self.input_length
        if input_length is None:
            raise UserError(
                "This classifier does not record the length that its texts were padded to in training: give it as "
                "`input_length` (120 for the spam classifier of Raschka's book), or 0 if they were not padded."
            )
        if input_length and not self.pads:
            raise UserError("This classifier reads a text's last token, and no padding: leave out `input_length`.")
        if input_length > context:
            raise UserError(f"`input_length` cannot be more than this model's context of {context}.")
        return replace(self, labels=labels or self.labels, input_length=input_length)
