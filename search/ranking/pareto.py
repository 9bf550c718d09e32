"""Several objectives: fronts, spread, hypervolume and the knee. Lower scores are better."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import moocore
import numpy as np
from numpy.typing import NDArray

from rungway.common.goals import Goals, Tolerance
from rungway.search.ranking.ranks import Entry, Key, breach_of

Points = Sequence[Sequence[float]] | NDArray[Any]
_MARGIN = 0.1


def _levels(points: Points) -> NDArray[Any]:
    """Each score as its rank in its column, so that neither units nor outliers weigh."""
    columns = np.asarray(points).T
    return np.column_stack([np.unique(column, return_inverse=True)[1] for column in columns])


def fronts(points: Points) -> NDArray[Any]:
    """0 for the points that none dominates, 1 for those that only these do, and so on."""
    return np.asarray(moocore.pareto_rank(_levels(points)))


def _crowding(levels: NDArray[Any], front: NDArray[Any]) -> NDArray[Any]:
    """The room between each point's neighbours on its front. The best on an objective has most."""
    room = np.zeros(len(levels))
    for column in levels.T:
        order = np.lexsort((column, front))
        values, is_edge = column[order], np.diff(front[order], prepend=-1, append=-1) != 0
        below = np.where(is_edge[:-1], np.inf, np.diff(values, prepend=0))
        above = np.where(is_edge[1:], 0, np.diff(values, append=0))
        room[order] += (below + above) / max(column.max(), 1)
    return room


def _by_spread(points: NDArray[Any]) -> NDArray[Any]:
    levels, front = _levels(points), fronts(points)
    return np.lexsort((*levels.T[::-1], -_crowding(levels, front), front))


def _by_tolerance(points: NDArray[Any], tolerance: Tolerance) -> NDArray[Any]:
    """Within it by the second objective, and outside by the first."""
    first, second = points.T
    order = np.lexsort(
        (second, first, np.where(first <= tolerance.edge(first.min()), second, np.inf))
    )
    # The best on the first objective sets the bar, so it must not be cut by those that meet it.
    setter = int(np.flatnonzero(first[order] == first.min())[0])
    return np.insert(np.delete(order, setter), min(setter, 1), order[setter])


class ParetoRanks:
    """By feasibility, then by front, then by spread. It sorts anew when asked after a change."""

    def __init__(self, goals: Goals, first_phase: int) -> None:
        self._goals, self._first_phase = goals, first_phase
        self._feasible: list[Entry] = []
        self._others: list[Entry] = []
        self._points = np.empty((0, len(goals.objectives)))
        self._order: list[Entry] = []
        self._places: dict[int, int] = {}
        self._fronts: dict[int, int] = {}

    def add(self, entry: Entry, /) -> None:
        has_point = isinstance(entry[0], Key) and not entry[0].violation
        (self._feasible if has_point else self._others).append(entry)

    def __len__(self) -> int:
        return len(self._feasible) + len(self._others)

    def _sorted(self) -> list[Entry]:
        if len(self._order) != len(self):
            keys: list[Any] = [key for key, _ in self._feasible[len(self._points) :]]
            self._points = np.vstack([self._points, *(key.point for key in keys)])
            self._others.sort()
            best = self._arrange().tolist() if self._feasible else []
            self._order = [self._feasible[at] for at in best] + self._others
            self._places = {trial: place for place, (_, trial) in enumerate(self._order)}
        return self._order

    def _arrange(self) -> NDArray[Any]:
        """In the order of the trials first, so that it does not matter who arrived when."""
        by_trial = np.argsort([trial for _, trial in self._feasible])
        points, tolerance = self._points[by_trial], self._goals.tolerance
        if tolerance is None:
            order = _by_spread(points)
        elif len(self) <= self._first_phase:
            order = np.lexsort(points.T[::-1])
        else:
            order = _by_tolerance(points, tolerance)
        return np.take(by_trial, order)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._sorted())

    def __getitem__(self, index: int, /) -> Entry:
        return self._sorted()[index]

    def index(self, entry: Entry, /) -> int:
        self._sorted()
        return self._places[entry[1]]

    def midrank(self, entry: Entry) -> float:
        return self.index(entry) + 0.5

    def first_of(self, entries: Collection[Entry]) -> Entry:
        self._sorted()
        return self._order[min(self._places[trial] for _, trial in entries)]

    def explain(self, entry: Entry, kept: int) -> str:
        if breach := breach_of(entry[0]):
            return breach
        self._sorted()
        if self._goals.tolerance:
            return f"the best {kept} went on"
        if len(self._fronts) != len(self._feasible):
            trials = (trial for _, trial in self._feasible)
            self._fronts = dict(zip(trials, fronts(self._points).tolist(), strict=True))
        return f"it was on front {self._fronts[entry[1]] + 1}, and the best {kept} went on"


def reference_for(points: Points) -> list[float]:
    """A little beyond the worst, so that the ends of a front count too."""
    worst, best = np.max(points, axis=0), np.min(points, axis=0)
    reference = worst + _MARGIN * np.where(worst > best, worst - best, np.abs(worst) + (worst == 0))
    return list(np.nan_to_num(reference).tolist())


def hypervolume(points: Points, reference: Sequence[float]) -> float:
    volume = float(moocore.hypervolume(np.asarray(points, float), ref=reference))
    return volume if math.isfinite(volume) else float(np.finfo(float).max)


def knee(front: Points) -> int:
    """The point that bulges furthest past the front's ends, with each objective from 0 to 1."""
    spans = np.ptp(front, axis=0)
    return int(((front - np.min(front, axis=0)) / np.where(spans, spans, 1)).sum(1).argmin())
