"""The job of `gpt2-server batch`."""

import difflib
import re
from collections.abc import Generator, Iterator
from functools import lru_cache
from itertools import filterfalse
from typing import Any

import msgspec

from app.jobs.job import Fields, Job
from app.jobs.source import MOST_COLUMNS, Record, RecordSource
from app.logs import log
from model import LLM, SamplingParams
from model.engine.results import Choice, Result
from model.errors import UserError

PROMPT = "prompt"
_LIKE_A_MISSPELLING = 0.85  # on difflib's scale
_OPTIONS = {*SamplingParams.model_fields, *SamplingParams.aliases, *SamplingParams.unsupported}
_BY_LETTERS = {name.replace("_", ""): name for name in _OPTIONS}


@lru_cache(MOST_COLUMNS)
def _option_of(column: str) -> str | None:
    """A spreadsheet's "Max Tokens" is `max_tokens`."""
    return _BY_LETTERS.get(re.sub(r"[\s_-]", "", column).casefold())


class BatchJob(Job[Result]):
    """A record whose text is in `prompt` is a /generate body. A field that is no option is only copied."""

    usual_column = PROMPT
    result_fields = (*Choice.__struct_fields__, "seed", "usage", "choices")

    def __init__(self, defaults: SamplingParams) -> None:
        self.defaults = defaults
        self.settings = defaults.given()
        self._may_have_logprobs = defaults.logprobs is not None

    def check(self, source: RecordSource) -> None:
        if not any(map(_is_prompt, source.text_columns)):
            return
        self._may_have_logprobs |= "logprobs" in map(_option_of, source.columns)
        for name in filterfalse(_option_of, source.columns):
            for option in difflib.get_close_matches(name.lower(), _OPTIONS, 1, _LIKE_A_MISSPELLING):
                log.warning("The column %r is not an option, so it is only copied. Did you mean %r?", name, option)

    def run(self, llm: LLM, records: Iterator[Record]) -> Generator[Result | UserError, None, None]:
        return llm.generate_each(map(self._item, records))

    def _item(self, record: Record) -> tuple[Any, SamplingParams] | UserError:
        try:
            prompt = record.value(record.column)
            fields = record.fields.items()
            options = {option: value for name, value in fields if (option := _option_of(name)) and value != ""}
            if not (options and _is_prompt(record.column)):
                return prompt, self.defaults
            return prompt, self.defaults.model_copy(update=SamplingParams.parse(options).given())
        except UserError as error:
            return error.with_traceback(None)

    def fields(self, outcome: Result) -> Fields:
        fields: Fields = msgspec.to_builtins(outcome.as_reply())
        return fields

    def table_columns(self) -> tuple[str, ...]:
        usual = ("choice", "text", "finish_reason", "seed", "prompt_tokens", "completion_tokens")
        return (*usual, "logprobs", "prompt_logprobs") if self._may_have_logprobs else usual

    def table_rows(self, outcome: Result) -> list[Fields]:
        shared = {"seed": outcome.seed, "prompt_tokens": outcome.usage.prompt_tokens}
        return [
            {**shared, **msgspec.structs.asdict(choice), "choice": number, "completion_tokens": len(choice.token_ids)}
            for number, choice in enumerate(outcome.choices)
        ]


def _is_prompt(column: str) -> bool:
    return column.strip().casefold() == PROMPT
