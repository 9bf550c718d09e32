"""The PBT explorer (Jaderberg et al.), which perturbs or resamples each value."""

import random
from collections.abc import Iterator
from typing import Any

from rungway.search.population.explorer import Explorer
from rungway.search.setup import Setup
from rungway.spec.configurations import draw_value
from rungway.spec.methods import PerturbingSpec
from rungway.spec.space import ChoiceParameter, Parameter, coerce_value
from rungway.wire import Params

_TRIES = 100
# On a linear scale, a value near zero would barely move. So it moves as if its magnitude were
# this share of the range.
_MIN_MAGNITUDE = 0.1


def perturb(parameter: Parameter, value: Any, change: float) -> Any:
    """Multiply `value` by 1 + `change`, within the parameter's range and on its grid.

    A choice moves to the next or the previous value instead.
    """
    if not change:
        return value
    direction = 1 if change > 0 else -1
    if isinstance(parameter, ChoiceParameter):
        return _shifted(parameter, parameter.index_of(value), direction)
    floor = 0 if parameter.log else _MIN_MAGNITUDE * (parameter.high - parameter.low)
    distance = max(abs(value), floor) * abs(change)
    if parameter.size is None:
        moved = value * (1 + change) if value >= floor else value + direction * distance
        return min(max(moved, parameter.low), parameter.high)
    points = max(1, round(distance / (parameter.step or 1)))
    return _shifted(parameter, parameter.index_of(value), direction * points)


def _shifted(parameter: Parameter, index: int | None, shift: int) -> Any:
    assert index is not None and parameter.size
    return parameter.at(min(max(index + shift, 0), parameter.size - 1))


class PbtExplorer(Explorer):
    """Resamples each value with probability `resampling`, and else perturbs it up or down."""

    def __init__(self, setup: Setup, options: PerturbingSpec) -> None:
        super().__init__(setup, options.mutate)
        self._options = options

    def candidates(
        self, parent: int, step: int, params: Params, generator: random.Random
    ) -> Iterator[Params]:
        for _ in range(_TRIES):
            yield {n: self._mutated(n, params[n], generator) for n in self.mutate if n in params}

    def _mutated(self, name: str, value: Any, generator: random.Random) -> Any:
        parameter = self.setup.space.parameters[name]
        try:
            value = coerce_value(parameter, value)
        except ValueError:  # The space changed, and no longer has this value.
            return draw_value(parameter, generator)
        if generator.random() < self._options.resampling:
            return draw_value(parameter, generator)
        return perturb(parameter, value, generator.choice((-1, 1)) * self._options.perturbation)
