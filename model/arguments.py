"""Checks of the arguments of public functions, so that a wrong call raises `UserError`."""

import functools
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from model.errors import UserError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def checked_call(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Explains an unknown keyword or a missing argument. A call that is right is not inspected."""

    @functools.wraps(function)
    def call(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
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


def check_integer(name: str, value: Any, least: int, most: float = math.inf) -> None:
    """NumPy's and PyTorch's integers pass too."""
    try:
        is_in_range = least <= operator.index(value) <= most
    except TypeError:
        is_in_range = False
    if not is_in_range:
        raise UserError(f"`{name}` must be a whole number, {_range(least, most)}, not {value!r}.")


def check_number(name: str, value: Any, least: float, most: float = math.inf) -> None:
    try:
        is_in_range = bool(least <= value <= most)
    except (TypeError, ValueError, RuntimeError):  # not a number, or an array of them
        is_in_range = False
    if not is_in_range:
        raise UserError(f"`{name}` must be a number, {_range(least, most)}, not {value!r}.")


def check_seed(seed: Any) -> None:
    """The range is that of PyTorch's generators."""
    if seed is not None:
        check_integer("seed", seed, least=-(2**63), most=2**64 - 1)


def _range(least: float, most: float) -> str:
    return f"{least} or more" if most == math.inf else f"between {least} and {most}"
