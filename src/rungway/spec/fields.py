"""The base class of the spec's models, and the field types that they share."""

from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError

from rungway.common.templates import as_text
from rungway.common.units import parse_bytes, parse_seconds
from rungway.spec.errors import suggest


class Section(BaseModel):
    """A part of the spec. It rejects unknown keys, and rewords errors to say how to fix them."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)
    key_owners: ClassVar[dict[str, str]] = {}
    """The keys of this block's alternatives, each with the names of those that take it."""

    key_hints: ClassVar[dict[str, str]] = {}
    """Keys that users may write by mistake, such as other tools', each with what to use instead."""

    @model_validator(mode="wrap")
    @classmethod
    def _reword_errors(cls, data: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if isinstance(data, dict):
            # In YAML, a key whose lines are all commented out is null: it means the default.
            optional = {name for name, field in cls.model_fields.items() if not field.is_required()}
            data = {k: v for k, v in data.items() if v is not None or k not in optional}
        try:
            return handler(data)
        except ValidationError as error:
            reworded = [
                InitErrorDetails(
                    type=PydanticCustomError("spec", "{text}", {"text": cls._message(details)}),
                    loc=details["loc"],
                    input=details["input"],
                )
                for details in error.errors()
            ]
            raise ValidationError.from_exception_data(cls.__name__, reworded) from None

    @classmethod
    def _message(cls, details: ErrorDetails) -> str:
        given = repr(details["input"])[:60]
        match details["type"]:
            case "spec":
                return details["msg"]
            case "value_error":
                return str(details["ctx"]["error"])
            case "missing":
                field = cls.model_fields[str(details["loc"][-1])]
                return "is required" + (f": {field.description}" if field.description else "")
            case "extra_forbidden" if owners := cls.key_owners.get(str(details["loc"][-1])):
                return f"belongs to {owners}; remove it, or change the name"
            case "extra_forbidden" if ours := cls.key_hints.get(str(details["loc"][-1])):
                return f"is not a known key; use {ours}"
            case "extra_forbidden":
                return f"is not a known key; {suggest(details['loc'][-1], cls.model_fields)}"
            case "model_type":
                return (
                    f"must be a mapping with keys among {', '.join(cls.model_fields)}, not {given}"
                )
            case "too_short" | "string_too_short":
                return "must not be empty"
        return f"{details['msg'].replace('Input should', 'must', 1)}; got {given}"


def one_of(*known: str) -> BeforeValidator:
    """Accept only these words, and suggest the nearest for any other."""

    def check(word: object) -> object:
        if word not in known:
            raise ValueError(f"{word!r} is not known; {suggest(word, known)}")
        return word

    return BeforeValidator(check)


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {as_text(value)}")
    return value


def _scalar_as_text(value: object) -> object:
    return as_text(value) if isinstance(value, int | float) else value


def _with_units(parse: Callable[[str], float]) -> BeforeValidator:
    """Accept a number, or text with units that `parse` reads."""
    return BeforeValidator(
        lambda value: parse(value) if isinstance(value, str) else _not_boolean(value),
        json_schema_input_type=float | str,
    )


OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Number = Annotated[float, BeforeValidator(_not_boolean)]
Integer = Annotated[int, Field(ge=-(2**53), le=2**53), BeforeValidator(_not_boolean)]
Count = Annotated[int, Field(ge=1, le=2**53), BeforeValidator(_not_boolean)]
Text = Annotated[str, BeforeValidator(_scalar_as_text)]
Seconds = Annotated[float, Field(gt=0), _with_units(parse_seconds)]
Bytes = Annotated[float, Field(gt=0), _with_units(parse_bytes)]
