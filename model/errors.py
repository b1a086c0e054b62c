"""The exceptions that are meant for the user's eyes."""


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


def first_sentence(error: Exception) -> str:
    """Enough of a library's error to name the cause inside a sentence of ours."""
    return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".") or type(error).__name__
