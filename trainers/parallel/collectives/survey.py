"""Measures the methods over ranks and sizes, but for those that the models call hopeless."""

import statistics
from collections.abc import Mapping
from typing import NamedTuple

from rungway.trainers.parallel.collectives.communicator import Communicator
from rungway.trainers.parallel.collectives.methods import GLOO, Collective, Method, methods_for
from rungway.trainers.parallel.collectives.models import Link, fit_models, predict
from rungway.trainers.parallel.collectives.routes import route
from rungway.trainers.parallel.collectives.timing import Timing, time_methods

_HOPELESS = 2.5
_LONGEST_SKIP = 3  # sizes in a row; then its forecast is too old to trust


class Point(NamedTuple):
    ranks: int
    size: int


class Cell(NamedTuple):
    timings: dict[Method, Timing]
    forecasts: dict[Method, float]
    """Of the methods that were skipped."""

    @property
    def seconds(self) -> dict[Method, float]:
        return self.forecasts | {method: timing.median for method, timing in self.timings.items()}


def twins(collective: Collective, methods: list[Method], point: Point) -> dict[Method, Method]:
    """For each method, the first that does the same here: a short message has no segments."""
    firsts: dict[object, Method] = {}
    found = {}
    for method in methods:
        work: object = (method.algorithm, min(method.segment, point.size))
        if method.sends_messages:
            rounds = route(collective, method.algorithm, *point, method.segment)
            work = tuple(map(tuple, rounds))
        found[method] = firsts.setdefault(work, method)
    return found


class Survey:
    """Of one collective. Give it each group's sizes from the smallest up."""

    def __init__(self, collective: Collective, link: Link) -> None:
        self.cells: dict[Point, Cell] = {}
        self.skipped = self.measured = 0
        self._collective = collective
        self._models = fit_models(link)
        self._adding = link.adding
        self._errors: dict[str, list[float]] = {name: [] for name in self._models}
        # Where a method was last timed: the size, and what each model's figure had to be scaled by.
        self._scales: dict[tuple[int, Method], tuple[int, dict[str, float]]] = {}

    @property
    def errors(self) -> dict[str, float]:
        """Each model's median error, as a share of the measured time."""
        return {name: statistics.median(errors) for name, errors in self._errors.items()}

    def measure(self, communicator: Communicator, size: int) -> None:
        point = Point(communicator.group.size(), size)
        methods = methods_for(self._collective, communicator.memory is not None)
        stand_ins = twins(self._collective, methods, point)
        distinct = list(dict.fromkeys(stand_ins.values()))
        predicted = {m: self._predict(m, point) for m in distinct if m.sends_messages}
        forecasts = self._hopeless(predicted, point)
        hopeful = [method for method in distinct if method not in forecasts]
        timings = time_methods(communicator, self._collective, hopeful, size)
        self.skipped, self.measured = self.skipped + len(forecasts), self.measured + len(timings)
        for method in predicted.keys() & timings.keys():
            for name, seconds in predicted[method].items():
                self._errors[name].append(abs(seconds / timings[method].median - 1))
        for method, twin in stand_ins.items():
            if twin in predicted and twin in timings:
                scales = {name: timings[twin].median / s for name, s in predicted[twin].items()}
                self._scales[point.ranks, method] = size, scales
        self.cells[point] = Cell(
            {method: timings[twin] for method, twin in stand_ins.items() if twin in timings},
            {method: forecasts[twin] for method, twin in stand_ins.items() if twin in forecasts},
        )

    def _predict(self, method: Method, point: Point) -> dict[str, float]:
        rounds = route(self._collective, method.algorithm, *point, method.segment)
        models = self._models.items()
        return {name: predict(model, self._adding, rounds, point.ranks) for name, model in models}

    def _hopeless(
        self, predicted: Mapping[Method, dict[str, float]], point: Point
    ) -> dict[Method, float]:
        """By the kindest model, once each is scaled to where the method was last timed."""
        before = self.cells.get(point._replace(size=point.size // 2))
        forecasts = {}
        for method, by_model in predicted.items():
            size, scales = self._scales.get((point.ranks, method), (0, {}))
            if point.size <= size << _LONGEST_SKIP:
                forecasts[method] = min(by_model[name] * scale for name, scale in scales.items())
        if before is None:
            return {}
        # No model covers these, but twice the bytes take at most twice as long.
        others = [2 * t.median for m, t in before.timings.items() if m == GLOO or m.shares_memory]
        bar = _HOPELESS * min([*others, *forecasts.values()])
        return {method: seconds for method, seconds in forecasts.items() if seconds > bar}
