"""PBT's way to explore: nudge each value up or down, or now and then draw it afresh."""

import random
from collections.abc import Iterator
from typing import Any

from rungway.search.population.explorer import Explorer
from rungway.search.setup import Setup
from rungway.spec.configurations import draw_value
from rungway.spec.methods import PerturbingSpec
from rungway.spec.space import ChoiceParameter, Parameter, own_value
from rungway.wire import Params

_TRIES = 100
# On a linear scale, a value nearer to zero than this share of the range moves as if it were not.
_SMALLEST_SIZE = 0.1


def perturb(parameter: Parameter, value: Any, change: float) -> Any:
    """`value` times 1 + `change`, kept in range and on the grid. A choice moves to a neighbour."""
    if not change:
        return value
    direction = 1 if change > 0 else -1
    if isinstance(parameter, ChoiceParameter):
        return _at(parameter, parameter.index_of(value), direction)
    floor = 0 if parameter.log else _SMALLEST_SIZE * (parameter.high - parameter.low)
    distance = max(abs(value), floor) * abs(change)
    if parameter.size is None:
        moved = value * (1 + change) if value >= floor else value + direction * distance
        return min(max(moved, parameter.low), parameter.high)
    points = max(1, round(distance / (parameter.step or 1)))
    return _at(parameter, parameter.index_of(value), direction * points)


def _at(parameter: Parameter, index: int | None, shift: int) -> Any:
    assert index is not None and parameter.size
    return parameter.at(min(max(index + shift, 0), parameter.size - 1))


class PbtExplorer(Explorer):
    def __init__(self, setup: Setup, options: PerturbingSpec) -> None:
        super().__init__(setup, options.mutate)
        self._options = options

    def changes(
        self, parent: int, step: int, params: Params, generator: random.Random
    ) -> Iterator[Params]:
        for _ in range(_TRIES):
            yield {n: self._next(n, params[n], generator) for n in self.mutate if n in params}

    def _next(self, name: str, value: Any, generator: random.Random) -> Any:
        parameter = self.setup.space.parameters[name]
        try:
            value = own_value(parameter, value)
        except ValueError:  # The space was changed.
            return draw_value(parameter, generator)
        if generator.random() < self._options.resampling:
            return draw_value(parameter, generator)
        return perturb(parameter, value, generator.choice((-1, 1)) * self._options.perturbation)
