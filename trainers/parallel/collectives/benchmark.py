"""Times the methods over group and message sizes, skipping those predicted to be far too slow."""

import statistics
from collections.abc import Mapping
from typing import NamedTuple

from rungway.trainers.parallel.collectives.algorithms import rounds_of
from rungway.trainers.parallel.collectives.communicator import Communicator
from rungway.trainers.parallel.collectives.methods import GLOO, Collective, Method, methods_for
from rungway.trainers.parallel.collectives.models import LinkTimings, fit_models, predict
from rungway.trainers.parallel.collectives.timing import Timing, time_methods

_TOO_SLOW = 2.5
_LONGEST_SKIP = 3  # sizes in a row, after which a method's forecast is too old to trust


class Point(NamedTuple):
    """A group size, and a message size in bytes."""

    ranks: int
    size: int


class PointTimings(NamedTuple):
    """The times of all methods at one point."""

    timings: dict[Method, Timing]
    forecasts: dict[Method, float]
    """The predicted seconds of the methods that were skipped."""

    @property
    def seconds(self) -> dict[Method, float]:
        return self.forecasts | {method: timing.median for method, timing in self.timings.items()}


def equivalent_methods(
    collective: Collective, methods: list[Method], point: Point
) -> dict[Method, Method]:
    """Map each method to the first that does the same work at this point.

    For example, segment sizes make no difference to a message that is shorter than all of them.
    """
    firsts: dict[object, Method] = {}
    found = {}
    for method in methods:
        work: object = (method.algorithm, min(method.segment, point.size))
        if method.sends_messages:
            rounds = rounds_of(collective, method.algorithm, *point, method.segment)
            work = tuple(map(tuple, rounds))
        found[method] = firsts.setdefault(work, method)
    return found


class CollectiveBenchmark:
    """Collects the timings of one collective. Measure each group's sizes in ascending order."""

    def __init__(self, collective: Collective, link: LinkTimings) -> None:
        self.cells: dict[Point, PointTimings] = {}
        self.skipped = self.measured = 0
        self._collective = collective
        self._models = fit_models(link)
        self._adding = link.adding
        self._errors: dict[str, list[float]] = {name: [] for name in self._models}
        # For each method: the size at which it was last timed, and the factor by which each model's
        # prediction was off there.
        self._scales: dict[tuple[int, Method], tuple[int, dict[str, float]]] = {}

    @property
    def errors(self) -> dict[str, float]:
        """Each model's median error, as a fraction of the measured time."""
        return {name: statistics.median(errors) for name, errors in self._errors.items()}

    def measure(self, communicator: Communicator, size: int) -> None:
        point = Point(communicator.group.size(), size)
        methods = methods_for(self._collective, communicator.memory is not None)
        stand_ins = equivalent_methods(self._collective, methods, point)
        distinct = list(dict.fromkeys(stand_ins.values()))
        predicted = {m: self._predict(m, point) for m in distinct if m.sends_messages}
        forecasts = self._too_slow(predicted, point)
        to_time = [method for method in distinct if method not in forecasts]
        timings = time_methods(communicator, self._collective, to_time, size)
        self.skipped, self.measured = self.skipped + len(forecasts), self.measured + len(timings)
        for method in predicted.keys() & timings.keys():
            for name, seconds in predicted[method].items():
                self._errors[name].append(abs(seconds / timings[method].median - 1))
        for method, twin in stand_ins.items():
            if twin in predicted and twin in timings:
                scales = {name: timings[twin].median / s for name, s in predicted[twin].items()}
                self._scales[point.ranks, method] = size, scales
        self.cells[point] = PointTimings(
            {method: timings[twin] for method, twin in stand_ins.items() if twin in timings},
            {method: forecasts[twin] for method, twin in stand_ins.items() if twin in forecasts},
        )

    def _predict(self, method: Method, point: Point) -> dict[str, float]:
        rounds = rounds_of(self._collective, method.algorithm, *point, method.segment)
        models = self._models.items()
        return {name: predict(model, self._adding, rounds, point.ranks) for name, model in models}

    def _too_slow(
        self, predicted: Mapping[Method, dict[str, float]], point: Point
    ) -> dict[Method, float]:
        """Return the methods to skip, with their predicted seconds.

        Each model is scaled to the method's last timing, and the most optimistic one counts.
        """
        before = self.cells.get(point._replace(size=point.size // 2))
        forecasts = {}
        for method, by_model in predicted.items():
            size, scales = self._scales.get((point.ranks, method), (0, {}))
            if point.size <= size << _LONGEST_SKIP:
                forecasts[method] = min(by_model[name] * scale for name, scale in scales.items())
        if before is None:
            return {}
        # No model covers these methods, but twice the bytes take at most twice as long.
        others = [2 * t.median for m, t in before.timings.items() if m == GLOO or m.shares_memory]
        bar = _TOO_SLOW * min([*others, *forecasts.values()])
        return {method: seconds for method, seconds in forecasts.items() if seconds > bar}
