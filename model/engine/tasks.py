"""A task is one text to score, embed or classify: the windows that the engine reads, and the result made of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from model.engine.request import Measure, Prompt, Request
from model.errors import NotFiniteError, naming_item
from model.inputs import GivenTexts
from model.sampling_params import SamplingParams

Outcome = TypeVar("Outcome")

ANY_TOKEN = 0  # appended to a window whose last row is wanted, since the engine reads all of a window but its end
_DRAW_NOTHING = SamplingParams.unchecked({"max_tokens": 0})


class MeasureTask(ABC, Generic[Outcome]):
    measure: Measure
    columns: int  # of what the engine measures
    token_count: int  # as reported in the usage
    name = "this text"  # for messages

    @abstractmethod
    def windows(self) -> Iterator[Prompt]:
        """There may be none."""

    @abstractmethod
    def outcome_of(self, rows: NDArray[np.float64]) -> Outcome:
        """From the rows of all its windows, which are finite."""

    def entries(self) -> int:
        """About how many numbers and strings its outcome holds."""
        return self.columns

    def rows_in(self, result: bytes) -> int:
        return len(result) // (self.columns * np.float32().itemsize)

    def finish(self, results: Iterable[bytes]) -> Outcome:
        """From the engine's result for each window."""
        rows = np.frombuffer(b"".join(results), np.float32).reshape(-1, self.columns)
        if not np.isfinite(rows).all():
            raise NotFiniteError(where=self.name)
        return self.outcome_of(rows.astype(np.float64))


def named_tasks(
    make: Callable[[int], MeasureTask[Outcome]], texts: GivenTexts, contexts: GivenTexts | None = None
) -> Iterator[MeasureTask[Outcome]]:
    """The task for each index of `texts`. An error about one text of a list, now or later, says which it is."""
    fields = ["text"] * texts.is_list + ["context"] * bool(contexts and contexts.is_list)
    for index in range(len(texts.items)):
        with naming_item(index, fields):
            task = make(index)
        if texts.is_list:
            task.name = f"`text[{index}]`"
        yield task


def request_for(windows: list[Prompt], measure: Measure, tenant: bytes = b"") -> Request:
    return Request(prompts=windows, params=_DRAW_NOTHING, tenant=tenant, measure=measure)
