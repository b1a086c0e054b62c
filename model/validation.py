"""Options and arguments that are checked by pydantic, and whose mistakes read as one sentence."""

import difflib
from functools import cache
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from model.errors import HALF_A_CHARACTER, ParameterError, has_half_a_character

Item = TypeVar("Item")

LONGEST_NAME = 64  # of an unknown field, as repeated in the message


def whole_characters(text: str) -> str:
    if has_half_a_character(text):
        raise ValueError(f"it {HALF_A_CHARACTER}")
    return text


Text = Annotated[str, AfterValidator(whole_characters)]
Items = Annotated[list[Item], Field(fail_fast=True)]  # a million wrong items make one error
Count = Annotated[int, Field(ge=0, le=2**63 - 1)]
Positive = Annotated[int, Field(ge=1, le=2**63 - 1)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]  # the range of PyTorch's generators

_adapter_for = cache(TypeAdapter)


def expecting(what: str) -> WrapValidator:
    """For a union: one message, where pydantic would give one for each member."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError as error:
            details = error.errors(include_input=False)
            ours = (str(detail["ctx"]["error"]) for detail in details if detail["type"] == "value_error")
            raise ValueError(next(ours, f"it should be {what}")) from None

    return WrapValidator(validate)


def _explain(error: ValidationError, *outer_names: str) -> ParameterError:
    first = error.errors(include_input=False)[0]
    names = [*outer_names, *map(str, first["loc"])]
    cause = first["msg"].removeprefix("Value error, ")
    return ParameterError(f"`{'.'.join(names)}` is not valid: {cause[0].lower()}{cause[1:]}.", names[0])


def checked(name: str, value: Any, kind: Any) -> Any:
    """One argument of a public function. NumPy's and PyTorch's numbers become Python's. Text is never parsed."""
    plain = value.tolist() if hasattr(value, "tolist") else value
    try:
        return _adapter_for(kind).validate_python(plain, strict=isinstance(plain, str | bytes))
    except ValidationError as error:
        raise _explain(error, name) from None


class Validated(BaseModel):
    """None is the same as leaving a field out. A mistake raises ParameterError."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    aliases: ClassVar[dict[str, str]] = {}  # another name: the field's own
    ignores_unknown: ClassVar[bool] = False
    unsupported: ClassVar[dict[str, Any]] = {}  # options that are refused, each with the value that does nothing

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise _explain(error) from None

    # Tells pydantic not to call this for a nested model, whose errors would then lose the start of their path.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        return cls(**values)

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        fields = cls.model_fields
        values: dict[str, Any] = {}
        for written, value in given.items():
            name: str = cls.aliases.get(written) or written
            if value is None and (name in fields or cls.ignores_unknown):
                continue
            if name in cls.unsupported:
                cls._refuse_unless_off(name, value)
            elif name not in fields:
                cls._refuse_unless_ignored(name, value)
            elif values.setdefault(name, value) is not value and values[name] != value:
                alias = next(alias for alias in given if cls.aliases.get(alias) == name)
                raise ParameterError(f"`{alias}` is another name for `{name}`, and the two differ.", alias)
        return values

    @classmethod
    def _refuse_unless_off(cls, name: str, value: Any) -> None:
        neutral = cls.unsupported[name]
        is_off = value in (None, "", [], {}, neutral) or (value is False and neutral is None)
        if not is_off:
            raise ParameterError(f"`{name}` is not supported.", name)

    @classmethod
    def _refuse_unless_ignored(cls, name: str, value: Any) -> None:
        if value is not None and not cls.ignores_unknown:
            name = name[:LONGEST_NAME]
            nearest = difflib.get_close_matches(name, [*cls.model_fields, *cls.aliases], n=1)
            hint = f" Did you mean `{nearest[0]}`?" if nearest else ""
            raise ParameterError(f"`{name}` is not a known field.{hint}", name)

    def given(self) -> dict[str, Any]:
        """The fields that were set, as opposed to left at their defaults."""
        return {name: getattr(self, name) for name in self.model_fields_set}
