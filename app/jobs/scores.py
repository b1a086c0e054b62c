"""The job of `gpt2-server score`."""

from collections.abc import Generator, Iterator
from typing import Any

import msgspec

from app.jobs.job import Fields, Job
from app.jobs.source import Record, RecordSource
from model import LLM
from model.data.columns import TEXT, find_column, listed
from model.engine.scoring import Score, TokenScore
from model.engine.words import WordScore
from model.errors import UserError
from model.scoring_params import ScoreParams

_TABLE_COLUMNS = {
    "text": ("logprob", "token_count", "perplexity"),
    "words": ("word", *WordScore.__struct_fields__[1:]),
    "tokens": ("token", *TokenScore.__struct_fields__[1:]),
}


class ScoreJob(Job[Score]):
    usual_column = TEXT

    def __init__(self, params: ScoreParams, context: str | None, context_column: str | None) -> None:
        if context is not None and context_column is not None:
            raise UserError("Give either `context` or `context_column`, not both.")
        self.params = params
        self.context = context or ""
        self.context_column = context_column
        self.result_fields = (*_TABLE_COLUMNS["text"], *([] if params.detail == "text" else [params.detail]))
        self.settings = {**params.model_dump(), "context": self.context, "context_column": context_column}

    def check(self, source: RecordSource) -> None:
        if self.context_column is not None and source.count and not find_column(self.context_column, source.columns):
            names = listed(list(source.columns))
            raise UserError(f"There is no column {self.context_column!r}: give one of {names} as `context_column`.")

    def run(self, llm: LLM, records: Iterator[Record]) -> Generator[Score | UserError, None, None]:
        return llm.score_each(map(self._item, records), **self.params.given())

    def _item(self, record: Record) -> tuple[Any, Any] | UserError:
        try:
            text = record.value(record.column)
            if self.context_column is None:
                return text, self.context
            return text, record.value(self.context_column, may_be_null=True)
        except UserError as error:
            return error.with_traceback(None)

    def fields(self, outcome: Score) -> Fields:
        return {name: getattr(outcome, name) for name in self.result_fields}

    def table_columns(self) -> tuple[str, ...]:
        return _TABLE_COLUMNS[self.params.detail]

    def table_rows(self, outcome: Score) -> list[Fields]:
        if self.params.detail == "text":
            return [self.fields(outcome)]
        parts = getattr(outcome, self.params.detail)
        return [dict(zip(self.table_columns(), msgspec.structs.astuple(part), strict=True)) for part in parts] or [{}]

    def columns_left_out(self, source: RecordSource) -> set[str]:
        """A long text would be repeated for each of its words."""
        if self.params.detail == "text":
            return set()
        context_column = self.context_column and find_column(self.context_column, source.columns)
        return source.text_columns | ({context_column} if context_column else set())
