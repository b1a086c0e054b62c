"""The exceptions that are meant for the user's eyes, and what helps to word them."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Returned = TypeVar("Returned")

HALF_A_CHARACTER = "has half of a surrogate pair, as from an emoji cut in two: remove it"


class UserError(Exception):
    """Something that the user can put right. The message is one sentence: the cause, and what to do.

    It names options as Python does, in backticks. The command line and the HTTP dialects put their own names there.
    """


class ParameterError(UserError):
    """A mistake in one named option or field."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextLengthError(ParameterError):
    """A prompt that does not fit the model's context."""


class NotFiniteError(UserError):
    """The model computed NaN or infinity for one request. No other request is affected."""

    def __init__(self, message: str | None = None, where: str = "this text") -> None:
        usual = f"The model computed NaN or infinity for {where}: its weights may be damaged or too large."
        super().__init__(message or usual)


@contextmanager
def naming_item(index: int, fields: Iterable[str]) -> Iterator[None]:
    """Makes an error about one of these fields, which are lists, say which item it is about."""
    try:
        yield
    except ParameterError as error:
        message = str(error)
        for field in fields:
            message = message.replace(f"`{field}`", f"`{field}[{index}]`", 1)
        raise type(error)(message, error.param) from None


def checked_call(function: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Explains an unknown keyword or a missing argument. A call that is right is not inspected."""

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Returned:
        try:
            return function(*arguments, **keywords)
        except TypeError:
            signature = inspect.signature(function)
            try:
                signature.bind(*arguments, **keywords)
            except TypeError as error:
                name = function.__qualname__.removesuffix(".__init__")
                known = ", ".join(each for each in signature.parameters if each != "self")
                raise UserError(f"{name}() was called wrongly ({error}): it takes {known}.") from None
            raise

    return call


def has_half_a_character(text: str) -> bool:
    """Python and JSON can hold a lone surrogate, but UTF-8 and the tokenizers cannot."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False


def first_sentence(error: BaseException) -> str:
    """Enough of a library's error to name the cause inside a sentence of ours."""
    return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".") or type(error).__name__
