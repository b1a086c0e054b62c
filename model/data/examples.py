"""Reads records that hold a prompt and its response, or a whole conversation, as lists of messages."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from msgspec import Struct

from model.data import csv_rows
from model.data.documents import Document, documents_of
from model.data.inputs import Input, Row, files_in, open_input
from model.data.records import PLAIN_SUFFIXES, SAMPLE_ROWS, table_of
from model.errors import HALF_A_CHARACTER, UserError, has_half_a_character
from model.tokenizers.chat_template import SYSTEM_ROLES, Messages

# The names that a field goes by. A record's first one counts.
_CONVERSATION = ("messages", "conversations")
_PROMPT = ("instruction", "prompt")
_INPUT = ("input", "context")
_RESPONSE = ("completion", "output", "response")

_ROLES = ("user", "assistant", *SYSTEM_ROLES)
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_WRITTEN_MESSAGES = re.compile(r"""\[\s*\{\s*["']+(role|content|from|value)["']+\s*:""")  # in a cell of a table
_HEADER_LINES = 12  # a table's header may stand below titles


class Example(Struct):
    messages: Messages
    responses: list[int]  # the indices of the messages that are to be learned


def stream_examples(path: Path) -> Iterator[tuple[str, Example | Document]]:
    """The examples of each file that holds some, and the documents of any other, each with the name of its file."""
    for file in files_in(path):
        with open_input(file) as source:
            for item in _items_of(source):
                yield source.name, item


def _items_of(source: Input) -> Iterator[Example | Document]:
    table = table_of(source, _column_in_header(source))
    if table is None:
        return documents_of(source, None, None)
    sample = list(islice(table, SAMPLE_ROWS))
    rows = chain(sample, table)
    if any(_is_example(_by_name(row.fields)) for row in sample):
        return map(_example_of, rows)
    if sample and all(_is_message(row) and row.line == sample[0].line for row in sample):
        # A file that is one object with a list in it is read as that list. Here the list is one conversation.
        return iter([_example_of(sample[0]._replace(fields={"messages": [row.fields for row in rows]}))])
    return documents_of(source, rows, None)


def _column_in_header(source: Input) -> str | None:
    """A column of examples, if the file begins like a table of them. It tells the table's reader where to start."""
    if source.suffix in PLAIN_SUFFIXES:
        return None
    count = _HEADER_LINES if source.suffix in csv_rows.SUFFIXES else 1
    for line in source.sample.split("\n", count)[:count]:
        names = [cell.strip('" ').casefold() for cell in re.split(r"[,;|\t]", line)]
        if _first(_PROMPT, names) and _first(_RESPONSE, names):
            return _first(_PROMPT, names)
        if _first(_CONVERSATION, names) and _WRITTEN_MESSAGES.search(source.sample):
            return _first(_CONVERSATION, names)
    return None


def _by_name(fields: dict[str, Any]) -> dict[str, Any]:
    return {str(name).strip().casefold(): value for name, value in fields.items()}


def _first(wanted: Iterable[str], names: Iterable[str]) -> str | None:
    return next((name for name in wanted if name in names), None)


def _value(wanted: Iterable[str], fields: dict[str, Any]) -> Any:
    """A table with several kinds of record has all their columns in each row, and some are empty."""
    return next((fields[name] for name in wanted if fields.get(name) not in (None, "")), None)


def _is_message(row: Row) -> bool:
    return row.fields.keys() >= {"role", "content"} or row.fields.keys() >= {"from", "value"}


def _is_example(fields: dict[str, Any]) -> bool:
    """A column of ordinary text may be called `messages` too."""
    return _holds_messages(_value(_CONVERSATION, fields)) or bool(_first(_PROMPT, fields) and _first(_RESPONSE, fields))


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and bool(_WRITTEN_MESSAGES.match(value)))


def _example_of(row: Row) -> Example:
    try:
        return _read_example(_by_name(row.fields))
    except UserError as error:
        raise UserError(f"{row.place} {error}") from None


def _read_example(fields: dict[str, Any]) -> Example:
    """Its errors are worded to follow the record's place."""
    if (conversation := _value(_CONVERSATION, fields)) is not None:
        entries = _entries_of(conversation)
    elif _first(_PROMPT, fields):
        entries = _exchange_of(fields)
    elif _first(_CONVERSATION, fields):
        entries = []
    else:
        raise UserError("has no messages, prompt or instruction, though other records do: repair or remove it.")
    messages = list(map(_message_of, entries))
    system = _text_of(fields.get("system"), "system")
    if system and not any(message["role"] in SYSTEM_ROLES for message in messages):
        messages.insert(0, {"role": "system", "content": system})
        entries.insert(0, {})
    responses = [
        index
        for index, (message, entry) in enumerate(zip(messages, entries, strict=True))
        if index and message["role"] == "assistant" and message["content"].strip() and entry.get("weight") != 0
    ]
    return Example(messages, responses)


def _exchange_of(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """A prompt and its response. Either may be a list of messages, as TRL writes them."""
    prompt = _value(_PROMPT, fields)
    response = _value(_RESPONSE, fields)
    if _holds_messages(prompt):
        entries = [entry | {"weight": 0} for entry in _entries_of(prompt)]
    else:
        parts = [_text_of(prompt, "prompt"), _text_of(_value(_INPUT, fields), "input")]
        entries = [{"role": "user", "content": "\n\n".join(filter(None, parts))}]
    if _holds_messages(prompt) and _holds_messages(response):
        return entries + _entries_of(response)
    return [*entries, {"role": "assistant", "content": _text_of(response, "response")}]


def _entries_of(conversation: Any) -> list[dict[str, Any]]:
    if isinstance(conversation, str):  # a cell of a table
        try:
            conversation = json.loads(conversation, strict=False)
        except (ValueError, RecursionError) as error:
            raise UserError(f"has messages that are not JSON ({error}): write them with json.dumps.") from None
    if not isinstance(conversation, list) or not all(isinstance(entry, dict) for entry in conversation):
        raise UserError(f'has {conversation!r:.40} for messages: write them as [{{"role": ..., "content": ...}}].')
    return list(map(_by_name, conversation))


def _message_of(entry: dict[str, Any]) -> dict[str, str]:
    """As /v1/chat/completions hands it to the template."""
    written_role = _value(("role", "from"), entry)
    role = str(written_role).strip().casefold()
    role = _SHAREGPT_ROLES.get(role, role)
    if role not in _ROLES:
        raise UserError(f"has a message with the role {written_role!r:.40}: make it system, user or assistant.")
    if entry.get("tool_calls") or entry.get("function_call"):
        raise UserError("has a call of a tool, which cannot be learned: write it as the message's content.")
    if not _first(("content", "value"), entry):
        raise UserError("has a message with no content: give it one, or remove it.")
    content = _value(("content", "value"), entry)
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "\n".join(_text_of(part.get("text"), "content") for part in content)
    message = {"role": role, "content": _text_of(content, "content")}
    if name := _text_of(entry.get("name"), "name"):
        message["name"] = name
    return message


def _text_of(value: Any, what: str) -> str:
    """A number is text too, as it would be in a CSV file. pandas writes an empty cell as NaN."""
    if value is None or value != value:
        return ""
    if isinstance(value, int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        raise UserError(f"has {value!r:.40} as its {what}, which is not text: write it as a string.")
    if has_half_a_character(value):
        raise UserError(f"{HALF_A_CHARACTER}.")
    return value
