"""The parameters of a search space, and the conditions between them."""

import graphlib
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Annotated, Any, Literal, Self, cast

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from rungway.common import size_limits
from rungway.common.templates import NAME
from rungway.spec.errors import Fault, suggest
from rungway.spec.fields import Count, Integer, Number, OneOrMore, Section

_Wanted = Annotated[list[Any], Field(min_length=1), OneOrMore]


def same(left: object, right: object) -> bool:
    """Compare two values, without counting `true` as equal to 1."""
    return left == right and isinstance(left, bool) == isinstance(right, bool)


class _Parameter(Section):
    when: dict[str, _Wanted] = Field(default_factory=dict)
    default: Any = Field(default=None, description="the value that you expect to be good")

    def is_active(self, params: Mapping[str, object]) -> bool:
        return all(
            name in params and any(same(params[name], value) for value in wanted)
            for name, wanted in self.when.items()
        )


def _check_range(low: float, high: float, log: bool, stepped: bool) -> None:
    if low > high:
        raise ValueError(f"low ({low}) is above high ({high}); swap them")
    if log and low <= 0:
        raise ValueError(f"low must be above 0 on a log scale, not {low}; raise it or drop `log`")
    if log and stepped:
        raise ValueError("`log` and `step` cannot be combined; drop one, or list a choice")


class FloatParameter(_Parameter):
    type: Literal["float"]
    low: Number = Field(description="the smallest value", ge=-1e300)
    high: Number = Field(description="the largest value", le=1e300)
    log: bool = False
    step: Annotated[Number, Field(gt=0)] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_range(self.low, self.high, self.log, self.step is not None)
        if self.step and (self.high - self.low) / self.step > 2**53:
            raise ValueError("step is too small for this range; drop it")
        return self

    @property
    def size(self) -> int | None:
        """The number of values, or None for a continuous range."""
        if self.step is None:
            return 1 if self.low == self.high else None
        return int((_decimal(self.high) - _decimal(self.low)) / _decimal(self.step)) + 1

    def at(self, index: int) -> float:
        return float(_decimal(self.low) + index * _decimal(self.step or 0))

    def index_of(self, value: object) -> int | None:
        if isinstance(value, bool) or not isinstance(value, int | float):
            return None
        index = round((value - self.low) / (self.step or 1))
        return index if 0 <= index < (self.size or 0) and self.at(index) == value else None


def _decimal(number: float) -> Decimal:
    # In decimal, three steps of 0.1 make 0.3.
    return Decimal(repr(number))


class IntParameter(_Parameter):
    type: Literal["int"]
    low: Integer = Field(description="the smallest value")
    high: Integer = Field(description="the largest value")
    log: bool = False
    step: Count = 1

    @model_validator(mode="after")
    def _check(self) -> Self:
        _check_range(self.low, self.high, self.log, self.step != 1)
        return self

    @property
    def size(self) -> int:
        return (self.high - self.low) // self.step + 1

    def at(self, index: int) -> int:
        return self.low + index * self.step

    def index_of(self, value: object) -> int | None:
        values = range(self.low, self.high + 1, self.step)
        return values.index(value) if type(value) is int and value in values else None


class ChoiceParameter(_Parameter):
    type: Literal["choice"]
    values: list[Any] = Field(
        description="the list to choose from", min_length=1, max_length=size_limits.CHOICES
    )

    @model_validator(mode="after")
    def _check(self) -> Self:
        for index, value in enumerate(self.values):
            if self.index_of(value) != index:
                raise ValueError(f"values holds {value!r} twice; keep one")
        return self

    @property
    def size(self) -> int:
        return len(self.values)

    def at(self, index: int) -> Any:
        return self.values[index]

    def index_of(self, value: object) -> int | None:
        return next((i for i, known in enumerate(self.values) if same(known, value)), None)


Parameter = FloatParameter | IntParameter | ChoiceParameter
Constant = bool | int | float | str | list[Any] | None


def _tag(entry: object) -> str:
    if isinstance(entry, _Parameter):
        entry = vars(entry)
    return f"<{entry['type']}>" if isinstance(entry, dict) else "<constant>"


def _check_type(entry: object) -> object:
    kinds = ("float", "int", "choice")
    if isinstance(entry, dict) and "type" not in entry:
        raise ValueError("needs a `type`: float, int or choice (a scalar or a list is a constant)")
    if isinstance(entry, dict) and entry["type"] not in kinds:
        raise ValueError(f"type {entry['type']!r} is not known; {suggest(entry['type'], kinds)}")
    return entry


Entry = Annotated[
    Annotated[FloatParameter, Tag("<float>")]
    | Annotated[IntParameter, Tag("<int>")]
    | Annotated[ChoiceParameter, Tag("<choice>")]
    | Annotated[Constant, Tag("<constant>")],
    Discriminator(_tag),
    BeforeValidator(_check_type),
]


def as_parameter(entry: Parameter | Constant) -> Parameter:
    """Return an entry of the space as a parameter. A constant becomes a choice of one value."""
    return entry if isinstance(entry, Parameter) else ChoiceParameter(type="choice", values=[entry])


def coerce_value(parameter: Parameter, value: object) -> Any:
    """Convert a value to the parameter's type, as 1 to 1.0. Raises ValueError if out of range."""
    if isinstance(parameter, IntParameter) and isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(parameter, ChoiceParameter):
        if (index := parameter.index_of(value)) is None:
            raise ValueError(f"is never {value!r:.60}, but one of {parameter.values!r:.200}")
        return parameter.at(index)
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    if is_number and parameter.low <= cast(float, value) <= parameter.high:
        if parameter.size is None:
            return float(cast(float, value))
        if (index := parameter.index_of(value)) is not None:
            return parameter.at(index)
    steps = f" in steps of {parameter.step}" if parameter.step else ""
    raise ValueError(f"is never {value!r:.60}: it is {parameter.low} to {parameter.high}{steps}")


def dependency_order(space: Mapping[str, Parameter]) -> list[str]:
    """Order the names so that each comes after those that its `when` reads."""
    graph = {name: sorted(space[name].when) for name in sorted(space)}
    return list(graphlib.TopologicalSorter(graph).static_order())


def is_free_name(name: str) -> bool:
    """Return whether a name suits a parameter that no command or rule needs to spell."""
    return 0 < len(name) <= 128 and name.isprintable()


def space_faults(space: Mapping[str, Parameter], has_free_names: bool = False) -> Iterator[Fault]:
    for name, parameter in space.items():
        if not (is_free_name(name) and (has_free_names or re.fullmatch(NAME, name))):
            yield Fault(
                f"space.{name}",
                "a name starts with a letter, and holds up to 128 letters, digits and _ . - /",
            )
        try:
            if parameter.default is not None:
                coerce_value(parameter, parameter.default)
        except ValueError as error:
            yield Fault(f"space.{name}.default", f"{name} {error}")
        for other, wanted in parameter.when.items():
            field = f"space.{name}.when.{other}"
            if other not in space:
                yield Fault(field, f"is not a parameter; {suggest(other, space)}")
            elif space[other].size is None:
                yield Fault(field, "is continuous, so it never equals a value; give it a `step`")
            elif never := [value for value in wanted if space[other].index_of(value) is None]:
                yield Fault(field, f"{other} is never {never[0]!r}; name values that it can take")
    try:
        dependency_order(space)
    except graphlib.CycleError as error:
        cycle = error.args[1]
        yield Fault(f"space.{cycle[0]}.when", f"forms a cycle ({' -> '.join(cycle)}); break it")
