"""Converts one trial's parameters between Optuna's distributions and the entries of a space."""

import math
from collections.abc import Mapping
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from rungway.common.protocol import Suggestions
from rungway.wire import to_value

_NOT_FINITE = ("NaN", "Infinity", "-Infinity")


def as_json(value: Any) -> Any:
    """Convert a parameter's value. A tuple becomes a list, as it does in Optuna's databases."""
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return to_value(value)
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if isinstance(value, str | int | float | None):
        return value
    raise TypeError(f"the choice {value!r:.80} cannot be stored; suggest a name, and look it up")


def from_json(value: Any) -> Any:
    return float(value) if isinstance(value, str) and value in _NOT_FINITE else value


def entry_of(distribution: BaseDistribution) -> dict[str, Any]:
    if isinstance(distribution, CategoricalDistribution):
        distinct: dict[object, Any] = {}
        for value in map(as_json, distribution.choices):
            distinct.setdefault(value if type(value) in (int, float) else repr(value), value)
        return {"type": "choice", "values": list(distinct.values())}
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    entry = {key: getattr(distribution, key) for key in ("low", "high", "log", "step")}
    kind = "int" if isinstance(distribution, IntDistribution) else "float"
    return {"type": kind} | {
        key: as_json(value) for key, value in entry.items() if value is not None
    }


def distribution_of(entry: Mapping[str, Any]) -> BaseDistribution:
    if entry["type"] == "choice":
        return CategoricalDistribution(list(map(from_json, entry["values"])))
    kind = IntDistribution if entry["type"] == "int" else FloatDistribution
    return kind(**{key: entry[key] for key in ("low", "high", "log", "step") if key in entry})


def suggestions_of(
    params: Mapping[str, Any], distributions: Mapping[str, BaseDistribution]
) -> Suggestions:
    return Suggestions(
        params={name: as_json(value) for name, value in params.items()},
        space={name: entry_of(distributions[name]) for name in params},
    )
