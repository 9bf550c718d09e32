"""Drawing and listing the configurations of a space."""

import math
import random
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from rungway.spec.errors import Fault, suggest
from rungway.spec.rules import ForbidRule, RuleError
from rungway.spec.space import (
    FloatParameter,
    IntParameter,
    Parameter,
    coerce_value,
    dependency_order,
)
from rungway.wire import Params

_COUNTED = 10_000  # configurations of the parameters that conditions and rules read
_PROBES = 2_000
_DEAD_ENDS = 1_000_000


class Space:
    """A search space: parameters, the conditions between them, and the `forbid` rules."""

    def __init__(
        self, parameters: Mapping[str, Parameter], rules: Sequence[ForbidRule] = ()
    ) -> None:
        self.parameters = parameters
        self.rules = rules
        self._order = dependency_order(parameters)

    @cached_property
    def defaults(self) -> Params:
        """The `default` of each parameter that has one."""
        given = {n: p for n, p in self.parameters.items() if p.default is not None}
        return {name: coerce_value(each, each.default) for name, each in given.items()}

    def build(self, choose: Callable[[str, Parameter], Any]) -> Params:
        """Build a configuration. `choose` is called only for parameters whose `when` holds."""
        chosen: Params = {}
        for name in self._order:
            if self.parameters[name].is_active(chosen):
                chosen[name] = choose(name, self.parameters[name])
        return self._in_spec_order(chosen)

    def draw(self, generator: random.Random, given: Params | None = None) -> Params:
        """Draw a configuration, using the `given` values where they apply. It may be forbidden."""
        fixed = given or {}
        return self.build(lambda n, p: fixed[n] if n in fixed else draw_value(p, generator))

    def decides(self, name: str) -> bool:
        """Return whether another parameter's `when` reads this one."""
        return any(name in parameter.when for parameter in self.parameters.values())

    def allows(self, params: Params) -> bool:
        return not any(rule.holds(params) for rule in self.rules)

    def keeps(self, params: Params, names: Iterable[str]) -> bool:
        """Return whether an earlier space's configuration is allowed, with `names` in range."""
        try:
            for name in params.keys() & names:
                _coerce(name, self.parameters.get(name), params)
        except ValueError:
            return False
        return self.allows(params)

    def adopt(self, params: Params) -> Params:
        """Convert `params` to this space's types. Raises ValueError if they do not fit it."""
        adopted = self.build(lambda name, parameter: _coerce(name, parameter, params))
        if extra := params.keys() - adopted.keys():
            raise ValueError(f"{min(extra)} is not a parameter, or its `when` does not hold")
        return adopted

    def completions(self, partial: Params, generator: random.Random) -> Iterator[Params]:
        """Yield random allowed configurations that have all of `partial`'s values."""
        given = {name: _coerce(name, self.parameters.get(name), partial) for name in partial}
        part = self.part(given.keys() | self._names_in_rules)
        needed = part._conditions_for(given)
        for _ in range(_PROBES):
            picked = {name: generator.choice(values) for name, values in needed.items()}
            drawn = part.draw(generator, picked | given)
            if given.keys() <= drawn.keys() and self.allows(drawn):
                yield self.draw(generator, drawn)

    def _conditions_for(self, names: Iterable[str]) -> dict[str, list[Any]]:
        """Return the values that other parameters must have for these to be active."""
        return {
            other: [coerce_value(self.parameters[other], value) for value in wanted]
            for parameter in self.part(names).parameters.values()
            for other, wanted in parameter.when.items()
        }

    @property
    def _names_in_rules(self) -> set[str]:
        return {name for rule in self.rules for name in rule.names}

    def part(self, names: Iterable[str]) -> "Space":
        """Return the subspace of these parameters and their dependencies, with its own rules."""
        kept = set(names)
        for name in reversed(self._order):
            if name in kept:
                kept.update(self.parameters[name].when)
        parameters = {name: self.parameters[name] for name in self.parameters if name in kept}
        return Space(parameters, [rule for rule in self.rules if rule.names <= kept])

    def configurations(self) -> Iterator[Params]:
        """Iterate over the allowed configurations. A continuous range gives only its low end."""
        dead_ends = 0

        def extend(chosen: Params, position: int) -> Generator[Params, None, set[str] | None]:
            """Yield the completions. If there are none, return the parameters that are to blame."""
            nonlocal dead_ends
            if broken := next((rule for rule in self.rules if rule.holds(chosen)), None):
                if (dead_ends := dead_ends + 1) > _DEAD_ENDS:
                    raise ValueError(f"{_DEAD_ENDS:,} configurations in a row are forbidden")
                return broken.names & chosen.keys()
            if position == len(self._order):
                dead_ends = 0
                yield self._in_spec_order(chosen)
                return None
            name = self._order[position]
            parameter = self.parameters[name]
            if not parameter.is_active(chosen):
                return (yield from extend(chosen, position + 1))
            blamed, has_any = set(parameter.when), False
            for index in range(parameter.size or 1):
                cause = yield from extend(chosen | {name: parameter.at(index)}, position + 1)
                if cause is not None and name not in cause:
                    return cause  # No other value would help. This is backjumping.
                blamed, has_any = blamed | (cause or set()), has_any or cause is None
            return None if has_any else blamed - {name}

        return extend({}, 0)

    def size(self) -> int | None:
        """Count the configurations. Return None if they are infinite or too costly to count."""
        if any(parameter.size is None for parameter in self.parameters.values()):
            return None
        read = {other for parameter in self.parameters.values() for other in parameter.when}
        deciding = self.part(read | self._names_in_rules)
        if math.prod(parameter.size or 1 for parameter in deciding.parameters.values()) > _COUNTED:
            return None
        return sum(
            math.prod(
                parameter.size or 1
                for name, parameter in self.parameters.items()
                if name not in deciding.parameters and parameter.is_active(chosen)
            )
            for chosen in deciding.configurations()
        )

    def _in_spec_order(self, chosen: Params) -> Params:
        return {name: chosen[name] for name in self.parameters if name in chosen}


def _coerce(name: str, parameter: Parameter | None, params: Params) -> Any:
    if parameter is None:
        raise ValueError(f"{name} is not a parameter")
    if name not in params:
        raise ValueError(f"{name} is missing")
    try:
        return coerce_value(parameter, params[name])
    except ValueError as error:
        raise ValueError(f"{name} {error}") from None


def draw_value(parameter: Parameter, generator: random.Random) -> Any:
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


def rule_faults(parameters: Mapping[str, Parameter], texts: Sequence[str]) -> Iterator[Fault]:
    rules, generator = [], random.Random(0)
    for index, text in enumerate(texts):
        try:
            rule = ForbidRule(text, parameters)
        except RuleError as error:
            yield Fault(f"forbid.{index}", str(error))
            continue
        rules.append(rule)
        read = Space(parameters).part(rule.names)
        draws = (read.draw(generator) for _ in range(_PROBES // 10))
        whole = [params for params in draws if rule.names <= params.keys()]
        if whole and all(rule.holds(params) is None for params in whole):
            yield Fault(
                f"forbid.{index}", f"mixes values of different types, as in {str(whole[0])[:200]}"
            )
    space = Space(parameters, rules)
    if next(space.completions({}, generator), None) is None and not space.size():
        yield Fault(
            "forbid",
            f"none of {_PROBES:,} random configurations is allowed; "
            "loosen it, or narrow the ranges to what it allows",
        )


def try_first_faults(
    space: Space, entries: Sequence[Params], allows_duplicates: bool = False
) -> Iterator[Fault]:
    for index, entry in enumerate(entries):
        field = f"try_first.{index}"
        if unknown := [name for name in entry if name not in space.parameters]:
            fix = suggest(unknown[0], space.parameters)
            yield Fault(f"{field}.{unknown[0]}", f"is not a parameter; {fix}")
            continue
        try:
            first = next(space.completions(entry, random.Random(0)), None)
        except ValueError as error:
            yield Fault(field, f"{error}; change it, or widen the space")
            continue
        if first is None:
            yield Fault(field, "is forbidden, or sets a parameter whose `when` does not hold")
            return  # Each such entry takes all the probes to find out.
        is_whole = all(n in entry or space.parameters[n].size == 1 for n in first)
        if is_whole and not allows_duplicates and entry in entries[:index]:
            yield Fault(field, "is listed twice; keep one, and use `repeats` for more seeds")
