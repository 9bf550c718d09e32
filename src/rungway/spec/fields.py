"""The base of the spec's models, and the kinds of value that they share."""

import re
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
from rungway.spec.errors import suggest


class Section(BaseModel):
    """A part of the spec. It refuses unknown keys, and words each error as a mend."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)
    elsewhere: ClassVar[dict[str, str]] = {}
    """Keys of this block's alternatives, each with the names of those that take it."""

    spelt: ClassVar[dict[str, str]] = {}
    """Other tools' keys, each with ours."""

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
                    type=PydanticCustomError("spec", "{text}", {"text": cls._mend(details)}),
                    loc=details["loc"],
                    input=details["input"],
                )
                for details in error.errors()
            ]
            raise ValidationError.from_exception_data(cls.__name__, reworded) from None

    @classmethod
    def _mend(cls, details: ErrorDetails) -> str:
        given = repr(details["input"])[:60]
        match details["type"]:
            case "spec":
                return details["msg"]
            case "value_error":
                return str(details["ctx"]["error"])
            case "missing":
                field = cls.model_fields[str(details["loc"][-1])]
                return "is required" + (f": {field.description}" if field.description else "")
            case "extra_forbidden" if owners := cls.elsewhere.get(str(details["loc"][-1])):
                return f"belongs to {owners}; remove it, or change the name"
            case "extra_forbidden" if ours := cls.spelt.get(str(details["loc"][-1])):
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


def _with_units(units: dict[str, int], example: str) -> Callable[[object], Any]:
    term = r"(\d+(?:\.\d+)?)\s*([a-z]*)\s*"

    def parse(value: object) -> object:
        if not isinstance(value, str):
            return _not_boolean(value)
        text = value.strip().lower()[:64]
        terms = re.findall(term, text)
        bare_among_several = len(terms) > 1 and any(not unit for _, unit in terms)
        if re.sub(term, "", text) or bare_among_several or any(u not in units for _, u in terms):
            raise ValueError(f"{value[:64]!r} is not understood; write it like {example}")
        return sum(float(amount) * units[unit] for amount, unit in terms)

    return parse


_SECONDS = {
    name: size
    for size, names in {
        1: ("", "s", "sec", "second", "seconds"),
        60: ("m", "min", "minute", "minutes"),
        3600: ("h", "hour", "hours"),
        86400: ("d", "day", "days"),
    }.items()
    for name in names
}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}

parse_bytes = _with_units(_BYTES, "500MB or 20GiB")

OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Number = Annotated[float, BeforeValidator(_not_boolean)]
Integer = Annotated[int, Field(ge=-(2**53), le=2**53), BeforeValidator(_not_boolean)]
Count = Annotated[int, Field(ge=1, le=2**53), BeforeValidator(_not_boolean)]
Text = Annotated[str, BeforeValidator(_scalar_as_text)]
Seconds = Annotated[
    float,
    Field(gt=0),
    BeforeValidator(_with_units(_SECONDS, "90s, 30m or 1h30m"), json_schema_input_type=float | str),
]
Bytes = Annotated[
    float,
    Field(gt=0),
    BeforeValidator(parse_bytes, json_schema_input_type=float | str),
]
