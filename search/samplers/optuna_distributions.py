"""Describing a search space, and the configurations tried in it, as Optuna's distributions."""

import json
from collections.abc import Iterable
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from rungway.spec.experiment import Spec
from rungway.spec.space import ChoiceParameter, IntParameter, Parameter, coerce_value
from rungway.wire import Params


def distributions_of(spec: Spec, tried: Iterable[Params]) -> dict[str, BaseDistribution]:
    used: dict[str, list[Any]] = {}
    for params in tried:
        for name, value in params.items():
            used.setdefault(name, []).append(value)
    return {name: _distribution(spec.parameters.get(name), seen) for name, seen in used.items()}


def labelled(params: Params) -> Params:
    """Replace lists and mappings by their JSON, since Optuna's choices must be scalars."""
    return {name: _label(value) for name, value in params.items()}


def _distribution(parameter: Parameter | None, seen: list[Any]) -> BaseDistribution:
    """Return a distribution that covers the parameter and every value that was tried.

    The space may have been replaced since some of the trials were sampled.
    """
    is_numeric = all(type(value) in (int, float) for value in seen)
    if isinstance(parameter, ChoiceParameter) or not is_numeric:
        listed = parameter.values if isinstance(parameter, ChoiceParameter) else []
        distinct = {json.dumps(value): _label(value) for value in [*listed, *seen]}
        return CategoricalDistribution(list(distinct.values()))
    if parameter is None:
        return FloatDistribution(min(seen), max(seen))
    if not all(_holds(parameter, value) for value in seen):
        low, high = min(parameter.low, *seen), max(parameter.high, *seen)
        return FloatDistribution(low, high, log=parameter.log and low > 0)
    if isinstance(parameter, IntParameter):
        last = parameter.at(parameter.size - 1)
        return IntDistribution(parameter.low, last, log=parameter.log, step=parameter.step)
    return FloatDistribution(parameter.low, parameter.high, log=parameter.log)


def _holds(parameter: Parameter, value: object) -> bool:
    try:
        coerce_value(parameter, value)
    except ValueError:
        return False
    return True


def _label(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, list | dict) else value
