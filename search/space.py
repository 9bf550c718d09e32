"""Drawing and listing the configurations of a space."""

import math
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from rungway.spec.space import FloatParameter, IntParameter, Parameter, dependency_order
from rungway.wire import Params


class Space:
    def __init__(self, parameters: Mapping[str, Parameter]) -> None:
        self.parameters = parameters
        self._order = dependency_order(parameters)

    def build(self, choose: Callable[[str, Parameter], Any]) -> Params:
        """One configuration. `choose` is asked only for the parameters whose `when` holds."""
        chosen: Params = {}
        for name in self._order:
            if self.parameters[name].is_active(chosen):
                chosen[name] = choose(name, self.parameters[name])
        return self._as_written(chosen)

    def draw(self, generator: random.Random) -> Params:
        return self.build(lambda _, parameter: _draw(parameter, generator))

    def configurations(self) -> Iterator[Params]:
        """Every configuration, lazily. A continuous range gives only its low end."""

        def extend(chosen: Params, position: int) -> Iterator[Params]:
            if position == len(self._order):
                yield self._as_written(chosen)
                return
            name = self._order[position]
            parameter = self.parameters[name]
            if not parameter.is_active(chosen):
                yield from extend(chosen, position + 1)
                return
            for index in range(parameter.size or 1):
                yield from extend(chosen | {name: parameter.at(index)}, position + 1)

        return extend({}, 0)

    def size(self) -> int | None:
        """How many configurations there are; None if they are endless or too tangled to count."""
        sizes = {name: parameter.size for name, parameter in self.parameters.items()}
        if None in sizes.values():
            return None
        read = {other for parameter in self.parameters.values() for other in parameter.when}
        if math.prod(sizes[name] or 1 for name in read) > 10_000:
            return None
        deciding = Space({name: self.parameters[name] for name in read})
        return sum(
            math.prod(
                parameter.size or 1
                for name, parameter in self.parameters.items()
                if name not in read and parameter.is_active(chosen)
            )
            for chosen in deciding.configurations()
        )

    def _as_written(self, chosen: Params) -> Params:
        return {name: chosen[name] for name in self.parameters if name in chosen}


def _draw(parameter: Parameter, generator: random.Random) -> Any:
    if isinstance(parameter, IntParameter) and parameter.log:
        value = round(_log_uniform(parameter.low - 0.5, parameter.high + 0.5, generator))
        return min(max(value, parameter.low), parameter.high)
    if isinstance(parameter, FloatParameter) and parameter.size is None:
        low, high = parameter.low, parameter.high
        real = _log_uniform(low, high, generator) if parameter.log else generator.uniform(low, high)
        return min(max(real, low), high)
    return parameter.at(generator.randrange(parameter.size or 1))


def _log_uniform(low: float, high: float, generator: random.Random) -> float:
    return math.exp(generator.uniform(math.log(low), math.log(high)))
