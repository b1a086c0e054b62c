"""All that resuming needs, as one safetensors file: it is replaced in one piece, and holds no pickle.

Every later release must open every earlier format. So a field that is added to anything in `RunRecord` needs a default,
and any other change needs a new FORMAT and a conversion in `read`.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from model.checkpoints.export import write_tensors
from model.errors import UserError
from model.networks.config import Config
from model.tokenizers.tokenizer import Vocabulary
from model.training import format_1
from model.training.recipe import Recipe

FORMAT = 2
_WEIGHTS = "weights/"
_OPTIMIZER = "optimizer/"


class RunRecord(msgspec.Struct, kw_only=True):
    recipe: Recipe
    config: Config
    bigram: bool
    vocabulary: Vocabulary
    text_digest: str
    reads_tables: bool = True  # runs from format 1 read CSV and .json files as plain text, and go on doing so
    has_examples: bool = False  # if not, a record is read as one text, even if it has a prompt and a response
    generation_config: dict[str, Any] = {}  # of the model that is being tuned
    losses: list[float] = []  # one a step
    validation_losses: dict[int, float] = {}  # by step
    scaler: dict[str, int | float] = {}  # of the loss, in fp16

    @property
    def step(self) -> int:
        return len(self.losses)


@dataclass(frozen=True)
class State:
    record: RunRecord
    weights: dict[str, Tensor]  # by parameter
    optimizer: dict[str, Tensor] = field(default_factory=dict)  # by "parameter/moment"

    def write(self, path: Path) -> None:
        tensors = {_WEIGHTS + name: tensor for name, tensor in self.weights.items()}
        tensors |= {_OPTIMIZER + name: tensor for name, tensor in self.optimizer.items()}
        # A tensor, because the header has a size limit that a long run's losses would pass.
        tensors["record"] = torch.frombuffer(bytearray(msgspec.json.encode(self.record)), dtype=torch.uint8)
        write_tensors(path, tensors, {"training_format": str(FORMAT)})

    @classmethod
    def read(cls, path: Path) -> "State":
        try:
            with safe_open(path, "pt") as file:
                saved_format = int((file.metadata() or {})["training_format"])
                if saved_format > FORMAT:
                    raise UserError(f"{path} comes from a later release of gpt2-server: upgrade to resume it.")
                tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
            text = tensors["record"].numpy().tobytes()
            record = msgspec.json.decode(format_1.convert_record(text) if saved_format == 1 else text, type=RunRecord)
        except (SafetensorError, OSError, KeyError, ValueError, msgspec.DecodeError) as error:
            raise UserError(
                f"{path} is not a whole training state ({error}): restore it, or go on from its folder with --model."
            ) from error
        return cls(record, _under(_WEIGHTS, tensors), _under(_OPTIMIZER, tensors))


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
