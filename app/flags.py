"""The library's options as flags of the command line: in the parser, and in messages."""

import inspect
import json
import re
from collections.abc import Collection, Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from typer import Option

from model.engine.config import EngineConfig
from model.errors import ParameterError
from model.validation import Validated

LOADING_FLAGS = frozenset({"model", "tokenizer", "revision", "column", *EngineConfig.model_fields})
_KEYWORD = re.compile(r'`(\w+)(?:="?([^`"]*)"?)?`')  # `heads`, `max_batch=4` or `device="cpu"`


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def with_flags(message: str, names: Collection[str] = LOADING_FLAGS) -> str:
    """Rewrites these keywords in a message of the library: `device="cpu"` becomes --device cpu."""

    def rewrite(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name not in names:
            return match[0]
        return flag_of(name) if value in (None, "True") else f"{flag_of(name)} {value}"

    return _KEYWORD.sub(rewrite, message)


def _members(annotation: Any) -> Iterator[Any]:
    """The plain types that an annotation allows, without their constraints and without None."""
    origin = get_origin(annotation)
    if origin is Annotated:
        yield from _members(get_args(annotation)[0])
    elif origin in (Union, UnionType):
        for member in get_args(annotation):
            yield from _members(member)
    elif origin is list:
        yield list[next(_members(get_args(annotation)[0]))]  # type: ignore[misc]
    elif annotation is not NoneType:
        yield annotation


def parameters_of(options: type[Validated]) -> Iterator[inspect.Parameter]:
    """A parameter for typer for each field. Its default is None, so that a flag that is left out sets nothing."""
    for name, field in options.model_fields.items():
        *others, kind = _members(field.annotation)  # of "one or a list", the list
        if kind is bool and others:  # pydantic reads "true" and "false"
            kind = Literal[("true", "false", *get_args(others[0]))]
        help = field.description or ""
        if get_origin(kind) is dict:
            kind = str
            help += " As JSON."
        elif get_origin(kind) is list:
            help += " May be repeated."
        spelling = [flag_of(name)] if field.default is False else []
        shown = False if field.default in (None, "", [], {}) or field.default is False else str(field.default)
        annotation = Annotated[kind | None, Option(*spelling, help=help, show_default=shown)]  # type: ignore[valid-type]
        yield inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def from_flags(options: type[Validated], values: dict[str, Any]) -> Validated:
    for name, field in options.model_fields.items():
        if any(get_origin(kind) is dict for kind in _members(field.annotation)) and values[name] is not None:
            try:
                values[name] = json.loads(values[name])
            except ValueError as error:
                raise ParameterError(f"`{name}` is not valid JSON: {error}.", name) from None
    return options.parse(values)
