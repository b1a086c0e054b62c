"""The contract between the engine and a back end."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from model.backends.scores import ScoreQuery, Upload, scores_from_logprobs
from model.backends.step import PAGE, Ints, Step


class Backend(ABC):
    """Runs steps. A row's logits and its draw never depend on the other rows, nor on how a prompt was cut up.

    That holds for overflows too: a row that is not finite spoils only itself and the later rows of its own sequence.
    The kernels check no bounds: ids, positions and counts are validated before they get here.
    Any one thread at a time may call a back end, and it need not be the thread that built it.
    """

    description: str  # for the start-up log
    device: torch.device  # where the logits and the drawn tokens are
    overlapped = False  # calls return before the work is done; only then can a step hold LAST_DRAWN
    spare_rows = 0  # a step this small costs about as much as one row, so it can be filled with guesses
    # If rows are paid for singly: how many cost as much as the step itself. Likely guesses then pay.
    fixed_cost_rows = 0
    buckets: tuple[int, ...] = ()  # sizes of step that each run code of their own, for the check at start-up
    key_block = PAGE  # keys that attention takes at a time: that check goes on into a second block

    @abstractmethod
    def forward(self, step: Step) -> Tensor:
        """Stores the rows' keys and values. Returns fp32 logits [picks, vocab_size], each row contiguous.

        The caller may change them in place before `draw`, which may spoil them.
        """

    @abstractmethod
    def logprobs(self, picks: Ints) -> Tensor:
        """The log-softmax of these rows of the last `forward`'s logits. The next call may overwrite it."""

    def score(self, query: ScoreQuery, upload: Upload) -> Tensor:
        """Reduces rows of the last `forward`'s logits to fp32 [picks, columns]. It may overwrite `logprobs`' result."""
        return scores_from_logprobs(self.logprobs(query.picks), query, upload)

    def residuals(self, step: Step) -> Tensor:
        """What the last block made of each row, as fp32 [rows, width], after a `forward` with `wants_residuals`."""
        raise NotImplementedError

    @abstractmethod
    def draw(self, step: Step) -> Tensor:
        """Draws int32 tokens [draws], on the device, for the step of the last `forward`.

        The next `forward` or `draw` may overwrite them. After NOT_FINITE, the slot's LAST_DRAWN is some valid id.
        """

    def forward_and_draw(self, step: Step) -> Tensor | Ints:
        """Both calls in one, for a step that has draws and whose logits nobody reads or changes.

        Tokens that are on the host already may come as an array, which is the caller's to keep.
        """
        self.forward(step)
        return self.draw(step)

    @abstractmethod
    def copy_page(self, source: int, target: int) -> None:
        """Copies a page of the cache, in every layer."""

    def rest(self, free_pages: list[int]) -> None:  # noqa: B027 (most back ends keep their memory)
        """The engine is idle: the memory behind these pages may go back to the system."""
