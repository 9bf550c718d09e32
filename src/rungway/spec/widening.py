"""Growing a space by the parameters that trials turn out to use."""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter

from rungway.common import size_limits
from rungway.spec.space import (
    ChoiceParameter,
    Entry,
    FloatParameter,
    IntParameter,
    Parameter,
    as_parameter,
    is_free_name,
)

_SPACE = TypeAdapter(dict[str, Entry])


def parse_space(entries: Mapping[str, Any]) -> dict[str, Parameter]:
    """Check the parameters that one trial has used. Raises ValueError."""
    space = {name: as_parameter(each) for name, each in _SPACE.validate_python(entries).items()}
    for name, parameter in space.items():
        if not is_free_name(name) or parameter.when or parameter.default is not None:
            raise ValueError(f"{name[:150]!r} is not a plain parameter with a printable name")
    return space


def changes_to(
    known: Mapping[str, Parameter], seen: Mapping[str, Parameter]
) -> dict[str, Parameter]:
    """Return the parameters that are new or must be wider, for `known` to cover `seen`."""
    room = size_limits.PARAMETERS - len(known)
    changes = {name: seen[name] for name in [name for name in seen if name not in known][:room]}
    wider = {name: _widened(known[name], seen[name]) for name in seen if name in known}
    return changes | {name: each for name, each in wider.items() if each != known[name]}


def _widened(known: Parameter, seen: Parameter) -> Parameter:
    """Cover both, unless they are of different kinds or the choice would be too long."""
    if isinstance(known, ChoiceParameter) and isinstance(seen, ChoiceParameter):
        values = known.values + [each for each in seen.values if known.index_of(each) is None]
        return known.model_copy(update={"values": values[: size_limits.CHOICES]})
    if type(known) is not type(seen):
        return known
    assert isinstance(known, FloatParameter | IntParameter) and not isinstance(
        seen, ChoiceParameter
    )
    lower, higher = sorted((known, seen), key=lambda each: each.low)
    whole = lower.model_copy(update={"high": max(known.high, seen.high)})
    is_one_grid = known.step == seen.step and whole.index_of(higher.low) is not None
    no_step = 1 if isinstance(known, IntParameter) else None
    scale = {"log": known.log and seen.log, "step": known.step if is_one_grid else no_step}
    return known.model_copy(update={"low": whole.low, "high": whole.high} | scale)
