"""What one kind of job has to say: how records become results, and how those are laid out."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from typing import Any, Generic, TypeVar

from app.jobs.source import Record, RecordSource
from model import LLM
from model.errors import UserError

Outcome = TypeVar("Outcome")
Fields = dict[str, Any]


class Job(ABC, Generic[Outcome]):
    usual_column: str  # of the input
    result_fields: tuple[str, ...]  # all that `fields` can give
    settings: dict[str, Any]  # whatever else than the input and the model decides the results

    @abstractmethod
    def check(self, source: RecordSource) -> None:
        """Looks at the input's columns before any work is done."""

    @abstractmethod
    def run(self, llm: LLM, records: Iterator[Record]) -> Generator[Outcome | UserError, None, None]:
        """One outcome or error for each record, in order."""

    @abstractmethod
    def fields(self, outcome: Outcome) -> Fields:
        """For JSON Lines."""

    @abstractmethod
    def table_columns(self) -> tuple[str, ...]:
        """All that `table_rows` can give."""

    @abstractmethod
    def table_rows(self, outcome: Outcome) -> list[Fields]:
        """For CSV and the terminal. There is at least one."""

    def columns_left_out(self, source: RecordSource) -> set[str]:
        """Of the input's, from a table."""
        return set()
