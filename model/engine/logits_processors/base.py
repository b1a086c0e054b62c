"""What the engine asks of a logits processor."""

from abc import ABC, abstractmethod

from model.backends.step import Ints
from model.engine.logits_processors.edits import LogitEdits
from model.engine.model_info import ModelInfo
from model.engine.sequence import Sequence
from model.engine.slots import Indices


class LogitsProcessor(ABC):
    """In each call, `slots` holds only slots for which `start` returned True, and none of them twice."""

    @abstractmethod
    def __init__(self, slots: int, model: ModelInfo) -> None: ...

    @abstractmethod
    def start(self, slot: int, sequence: Sequence) -> bool:
        """Sets up the slot's state from the sequence's window. False if the sequence does not use this option."""

    @abstractmethod
    def apply(self, edits: LogitEdits, rows: Indices, slots: Indices) -> None:
        """Edits one row of the logits for each slot."""

    def append(self, slots: Indices, tokens: Ints) -> None:  # noqa: B027 (a processor may ignore new tokens)
        """Each slot has one more token."""

    def retract(self, slots: Indices, tokens: Ints) -> None:  # noqa: B027
        """Undoes the latest `append`, whose tokens were only guesses."""

    def finished(self, slots: Indices) -> Indices:
        """Those of the slots whose logits it will never edit again."""
        return slots[:0]
