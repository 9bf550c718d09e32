"""Multi-objective ranking: Pareto fronts, crowding distance, hypervolume and the knee point.

A point has one score for each objective, and lower scores are better.
"""

import heapq
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import moocore
import numpy as np
from numpy.typing import NDArray
from sortedcontainers import SortedList

from rungway.common.goals import Goals, Tolerance
from rungway.search.ranking.ranks import Entry, ResultKey, breach_of

Points = Sequence[Sequence[float]] | NDArray[Any]
_REFERENCE_MARGIN = 0.1
_ALWAYS_SORTED = 256


class _Place(NamedTuple):
    position: float
    point: tuple[float, ...]
    entry: Entry
    front: int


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

    A tolerance replaces the last two. A new result can reorder all others, so a large collection is
    sorted anew only when it has grown by a sixteenth. In between, a result is put into its front
    without moving any other. The order does not depend on when it is asked for.
    """

    def __init__(self, goals: Goals, first_phase: int) -> None:
        self._goals, self._first_phase = goals, first_phase
        self._feasible: list[Entry] = []  # in order of arrival
        self._infeasible: SortedList[Entry] = SortedList()
        self._sorted_for: tuple[int, bool] | None = None
        self._places: dict[int, _Place] = {}
        self._order: SortedList[_Place] = SortedList()
        self._unspent: list[_Place] = []  # a heap, for `first_of`

    def add(self, entry: Entry, /) -> None:
        has_point = isinstance(entry[0], ResultKey) and not entry[0].violation
        (self._feasible.append if has_point else self._infeasible.add)(entry)

    def __len__(self) -> int:
        return len(self._feasible) + len(self._infeasible)

    def _update(self) -> None:
        count, is_early = _sorted_count(len(self._feasible)), len(self) <= self._first_phase
        if count and self._sorted_for != (count, is_early):
            self._sorted_for = count, is_early
            self._sort(self._feasible[:count], is_early)
        for entry in self._feasible[len(self._order) :]:
            place = self._places[entry[1]] = self._place_of(entry, is_early)
            self._order.add(place)
            heapq.heappush(self._unspent, place)

    def _sort(self, entries: list[Entry], is_early: bool) -> None:
        """Sort these entries. Ties go by trial number, never by order of arrival."""
        entries.sort(key=lambda entry: entry[1])
        points = np.array([_point(entry) for entry in entries])
        if (tolerance := self._goals.tolerance) is None:
            order = _order_by_crowding(points)
        else:
            order = (
                np.lexsort(points.T[::-1]) if is_early else _order_by_tolerance(points, tolerance)
            )
        self._columns, self._fronts = points[order].T.copy(), fronts(points[order])
        ranked = zip(order.tolist(), self._fronts.tolist(), strict=True)
        self._unspent = [_Place(at, (), entries[n], front) for at, (n, front) in enumerate(ranked)]
        self._order = SortedList(self._unspent)
        self._places = {place.entry[1]: place for place in self._unspent}

    def _place_of(self, entry: Entry, is_early: bool) -> _Place:
        """Place an entry among the sorted ones: after all that dominate it, and before the rest."""
        point, columns = _point(entry), self._columns
        if tolerance := self._goals.tolerance:
            edge = -math.inf if is_early else tolerance.edge(columns[0].min())
            is_within = columns[0] <= edge
            if point[0] <= edge:
                before = is_within & (columns[1] <= point[1])
            else:
                before = is_within | (columns[0] <= point[0])
            return _Place(int(before.sum()) - 0.5, point, entry, 0)
        scores = np.array(point)[:, None]
        no_worse, no_better = (columns <= scores).all(0), (columns >= scores).all(0)
        front = int(self._fronts[no_worse & ~no_better].max(initial=-1)) + 1
        start, stop = np.searchsorted(self._fronts, [front, front + 1]).tolist()
        leads = (no_better & ~no_worse)[start:stop].any()
        return _Place((start if leads else (start + stop + 1) // 2) - 0.5, point, entry, front)

    def __iter__(self) -> Iterator[Entry]:
        self._update()
        return itertools.chain((place.entry for place in self._order), self._infeasible)

    def __getitem__(self, index: int, /) -> Entry:
        self._update()
        index %= len(self)
        beyond = index - len(self._order)
        return self._order[index].entry if beyond < 0 else self._infeasible[beyond]

    def index(self, entry: Entry, /) -> int:
        self._update()
        if place := self._places.get(entry[1]):
            return self._order.index(place)
        return len(self._order) + self._infeasible.index(entry)

    def midrank(self, entry: Entry) -> float:
        return self.index(entry) + 0.5

    def first_of(self, entries: Collection[Entry]) -> Entry:
        self._update()
        while self._unspent and self._unspent[0].entry not in entries:
            heapq.heappop(self._unspent)
        return self._unspent[0].entry if self._unspent else next(iter(entries))

    def explain(self, entry: Entry, kept: int) -> str:
        if breach := breach_of(entry[0]):
            return breach
        self._update()
        if self._goals.tolerance:
            return f"the best {kept} went on"
        return f"it was on front {self._places[entry[1]].front + 1}, and the best {kept} went on"


def _point(entry: Entry) -> tuple[float, ...]:
    assert isinstance(entry[0], ResultKey)
    return entry[0].point


def _sorted_count(count: int) -> int:
    """Return how many of the first results are sorted together: all, or all but a sixteenth."""
    return count if count <= _ALWAYS_SORTED else count - count % (1 << count.bit_length() - 5)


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
