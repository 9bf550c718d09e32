"""Multi-objective ranking: Pareto fronts, crowding distance, hypervolume and the knee point.

A point has one score for each objective, and lower scores are better.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import moocore
import numpy as np
from numpy.typing import NDArray

from rungway.common.goals import Goals, Tolerance
from rungway.search.ranking.ranks import Entry, ResultKey, breach_of

Points = Sequence[Sequence[float]] | NDArray[Any]
_REFERENCE_MARGIN = 0.1


def _column_ranks(points: Points) -> NDArray[Any]:
    """Replace each score by its rank in its column, so that units and outliers do not matter."""
    columns = np.asarray(points).T
    return np.column_stack([np.unique(column, return_inverse=True)[1] for column in columns])


def fronts(points: Points) -> NDArray[Any]:
    """Return each point's front: 0 if no point dominates it, 1 if only front 0 does, and so on."""
    return np.asarray(moocore.pareto_rank(_column_ranks(points)))


def _crowding_distances(ranks: NDArray[Any], front: NDArray[Any]) -> NDArray[Any]:
    """Return the distance between each point's neighbours on its front.

    It is infinite for the best point of a front on any objective.
    """
    distances = np.zeros(len(ranks))
    for column in ranks.T:
        order = np.lexsort((column, front))
        values, is_edge = column[order], np.diff(front[order], prepend=-1, append=-1) != 0
        below = np.where(is_edge[:-1], np.inf, np.diff(values, prepend=0))
        above = np.where(is_edge[1:], 0, np.diff(values, append=0))
        distances[order] += (below + above) / max(column.max(), 1)
    return distances


def _order_by_crowding(points: NDArray[Any]) -> NDArray[Any]:
    """Return the points' indices sorted by front, and then with the least crowded first."""
    ranks, front = _column_ranks(points), fronts(points)
    return np.lexsort((*ranks.T[::-1], -_crowding_distances(ranks, front), front))


def _order_by_tolerance(points: NDArray[Any], tolerance: Tolerance) -> NDArray[Any]:
    """Sort the points within the tolerance by the second objective, then the rest by the first."""
    first, second = points.T
    order = np.lexsort(
        (second, first, np.where(first <= tolerance.edge(first.min()), second, np.inf))
    )
    # The tolerance is measured from the best on the first objective, so keep it in the top two.
    best = int(np.flatnonzero(first[order] == first.min())[0])
    return np.insert(np.delete(order, best), min(best, 1), order[best])


class ParetoRanks:
    """Ranks results by feasibility, then by Pareto front, then by crowding distance.

    A tolerance replaces the last two. Sorting is lazy: it happens at the first query after a
    change.
    """

    def __init__(self, goals: Goals, first_phase: int) -> None:
        self._goals, self._first_phase = goals, first_phase
        self._feasible: list[Entry] = []
        self._infeasible: list[Entry] = []
        self._points = np.empty((0, len(goals.objectives)))
        self._order: list[Entry] = []
        self._places: dict[int, int] = {}
        self._fronts: dict[int, int] = {}

    def add(self, entry: Entry, /) -> None:
        has_point = isinstance(entry[0], ResultKey) and not entry[0].violation
        (self._feasible if has_point else self._infeasible).append(entry)

    def __len__(self) -> int:
        return len(self._feasible) + len(self._infeasible)

    def _sorted(self) -> list[Entry]:
        if len(self._order) != len(self):
            keys: list[Any] = [key for key, _ in self._feasible[len(self._points) :]]
            self._points = np.vstack([self._points, *(key.point for key in keys)])
            self._infeasible.sort()
            best = self._order_feasible().tolist() if self._feasible else []
            self._order = [self._feasible[at] for at in best] + self._infeasible
            self._places = {trial: place for place, (_, trial) in enumerate(self._order)}
        return self._order

    def _order_feasible(self) -> NDArray[Any]:
        """Sort the feasible entries. Ties go by trial number, never by order of arrival."""
        by_trial = np.argsort([trial for _, trial in self._feasible])
        points, tolerance = self._points[by_trial], self._goals.tolerance
        if tolerance is None:
            order = _order_by_crowding(points)
        elif len(self) <= self._first_phase:
            order = np.lexsort(points.T[::-1])
        else:
            order = _order_by_tolerance(points, tolerance)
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


def reference_point(points: Points) -> list[float]:
    """Return a hypervolume reference point just beyond the worst, so that a front's ends count."""
    worst, best = np.max(points, axis=0), np.min(points, axis=0)
    reference = worst + _REFERENCE_MARGIN * np.where(
        worst > best, worst - best, np.abs(worst) + (worst == 0)
    )
    return list(np.nan_to_num(reference).tolist())


def hypervolume(points: Points, reference: Sequence[float]) -> float:
    """Return the volume that the points dominate, up to the reference point."""
    volume = float(moocore.hypervolume(np.asarray(points, float), ref=reference))
    return volume if math.isfinite(volume) else float(np.finfo(float).max)


def knee(front: Points) -> int:
    """Return the index of the point with the lowest sum of scores, each scaled from 0 to 1."""
    spans = np.ptp(front, axis=0)
    return int(((front - np.min(front, axis=0)) / np.where(spans, spans, 1)).sum(1).argmin())
