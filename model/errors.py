"""The exceptions that are meant for the user's eyes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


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


def first_sentence(error: BaseException) -> str:
    """Enough of a library's error to name the cause inside a sentence of ours."""
    return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".") or type(error).__name__
