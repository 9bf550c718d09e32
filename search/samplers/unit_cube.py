"""Maps a space to a unit cube, in which a uniform point is a random configuration."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rungway.spec.configurations import Space
from rungway.spec.space import ChoiceParameter, IntParameter, Parameter, dependency_order
from rungway.wire import Params

Array = NDArray[np.float64]
_Scalar = str | int | float

_MAX_CATEGORIES = 16  # A longer choice stays one column, in the order of its values.
_ONE_HOT_SCALE = 0.35  # Two categories are then as far apart as half of a range.


class _Axis:
    """Maps one parameter to the range 0 to 1. A discrete value maps to the middle of its bin."""

    def __init__(self, parameter: Parameter) -> None:
        self._parameter = parameter
        self._is_log = not isinstance(parameter, ChoiceParameter) and parameter.log
        self._is_indexed = parameter.size is not None and not self._is_log
        if isinstance(parameter, ChoiceParameter) or self._is_indexed:
            self._low, self._high = 0.0, (parameter.size or 1) - 1.0
        else:
            self._low, self._high = parameter.low, parameter.high
        values = parameter.values if isinstance(parameter, ChoiceParameter) else ()
        self._indices = {(type(v), v): i for i, v in enumerate(values) if isinstance(v, _Scalar)}
        margin = 0.5 * (parameter.size is not None)
        self._start = self._warp(np.float64(self._low - margin))
        self._length = self._warp(np.float64(self._high + margin)) - self._start

    def _warp(self, numbers: Any) -> Any:
        return np.log(numbers) if self._is_log else numbers

    def numbers(self, units: Any) -> Any:
        """Convert coordinates to numbers: indices for a parameter on a grid, and else values."""
        numbers = self._start + units * self._length
        if self._is_log:
            numbers = np.exp(numbers)
        if self._parameter.size is not None:
            numbers = np.round(numbers)
        return np.clip(numbers, self._low, self._high)

    def units(self, numbers: Any) -> Any:
        """Convert numbers back to coordinates."""
        return (self._warp(np.clip(numbers, self._low, self._high)) - self._start) / self._length

    def value(self, unit: float) -> Any:
        """Convert a coordinate to the parameter's value."""
        number = self.numbers(unit)
        if self._is_indexed:
            return self._parameter.at(int(number))
        return int(number) if isinstance(self._parameter, IntParameter) else float(number)

    def number(self, value: object) -> float:
        """Convert a value to its number, or to NaN if a change of the space left it without one."""
        parameter = self._parameter
        if isinstance(parameter, ChoiceParameter):
            if isinstance(value, _Scalar) and (type(value), value) in self._indices:
                return self._indices[type(value), value]
            index = parameter.index_of(value)
            return math.nan if index is None else index
        if isinstance(value, bool) or not isinstance(value, int | float):
            return math.nan
        return (value - parameter.low) / (parameter.step or 1) if self._is_indexed else value


class UnitCube:
    """Converts configurations to and from rows of coordinates.

    There is a column for each parameter that is not a constant. An inactive parameter is NaN.
    """

    def __init__(self, space: Space) -> None:
        self._space = space
        self._axes = {n: _Axis(p) for n, p in sorted(space.parameters.items()) if p.size != 1}
        self.names = list(self._axes)
        self.dimensions = len(self.names)
        self.categories = np.array(
            [
                parameter.size if isinstance(parameter, ChoiceParameter) else 0
                for parameter in (space.parameters[name] for name in self.names)
            ]
        )
        """For each column, how many unordered values it has; 0 for a number."""
        self._is_one_hot = (self.categories > 0) & (self.categories <= _MAX_CATEGORIES)
        widths = np.where(self._is_one_hot, self.categories, 1).astype(int)
        self._first_features = np.cumsum(widths) - widths
        self.feature_parameters = np.repeat(np.arange(self.dimensions), widths)
        """For each column of `features`, the column that it comes from."""

    def encode(self, configurations: Sequence[Params]) -> Array:
        return self.scale([self.numbers(params) for params in configurations])

    def numbers(self, params: Params) -> Array:
        """Return a configuration's values or indices, which `scale` turns into coordinates."""
        row = [
            axis.number(params[n]) if n in params else math.nan for n, axis in self._axes.items()
        ]
        return np.array(row, dtype=float)

    def scale(self, rows: Sequence[Array]) -> Array:
        """Convert rows of `numbers` to coordinates."""
        units = np.array(rows, dtype=float).reshape(len(rows), self.dimensions)
        for column, axis in enumerate(self._axes.values()):
            units[:, column] = axis.units(units[:, column])
        return units

    def decode(self, unit: Sequence[float] | Array) -> Params:
        given = dict(zip(self.names, unit, strict=True))
        return self._space.build(
            lambda name, p: self._axes[name].value(given[name]) if name in given else p.at(0)
        )

    def snap(self, units: Array) -> Array:
        """Move many points to valid configurations at once, as decoding and encoding would."""
        numbers = {
            name: axis.numbers(units[:, i]) for i, (name, axis) in enumerate(self._axes.items())
        }
        active: dict[str, NDArray[np.bool_]] = {}
        for name in dependency_order(self._space.parameters):
            active[name] = np.ones(len(units), dtype=bool)
            for other, wanted in self._space.parameters[name].when.items():
                active[name] &= active[other]
                if axis := self._axes.get(other):
                    targets = np.round([axis.number(value) for value in wanted])
                    active[name] &= np.isin(numbers[other], targets)
        snapped = np.empty_like(units)
        for column, (name, axis) in enumerate(self._axes.items()):
            snapped[:, column] = np.where(active[name], axis.units(numbers[name]), np.nan)
        return snapped

    def features(self, units: Array) -> Array:
        """Return columns for distances: one-hot categories, and 0.5 for an inactive number."""
        features = np.zeros((len(units), len(self.feature_parameters)))
        is_one_hot, firsts = self._is_one_hot, self._first_features
        features[:, firsts[~is_one_hot]] = np.nan_to_num(units[:, ~is_one_hot], nan=0.5)
        counts = self.categories[is_one_hot]
        chosen = np.floor(units[:, is_one_hot] * counts)
        rows, columns = np.nonzero((chosen >= 0) & (chosen < counts))
        ones = firsts[is_one_hot][columns] + chosen[rows, columns].astype(int)
        features[rows, ones] = _ONE_HOT_SCALE
        return features
