"""Fits a decision function to a table of timings: a quadtree, or an entropy tree."""

import statistics
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from sklearn.tree import DecisionTreeClassifier

from rungway.trainers.parallel.collectives.benchmark import Point, PointTimings
from rungway.trainers.parallel.collectives.methods import GLOO, Method

QUADTREE_DEPTH = 4
_NOISE = 0.05
_FOLDS = 5

Penalties = Mapping[Point, Mapping[Method, float]]
"""For each point, the fraction by which each method is slower than the best."""


class Decision(NamedTuple):
    """A function that picks the method for a point, and the number of leaves in its tree."""

    choose: Callable[[Point], Method]
    leaves: int


def penalties(cell: PointTimings) -> dict[Method, float]:
    """Return the fraction by which each method is slower than the best measured one."""
    best = min(timing.median for timing in cell.timings.values())
    return {method: max(seconds / best - 1, 0) for method, seconds in cell.seconds.items()}


def adjusted_penalties(cell: PointTimings) -> dict[Method, float]:
    """Return penalties that favour gloo's own method over any that is not clearly faster."""
    costs, own = penalties(cell), cell.timings[GLOO]
    for method in costs.keys() - {GLOO}:
        timing = cell.timings.get(method)
        if not (timing and timing.high < own.low and timing.median < own.median * (1 - _NOISE)):
            costs[method] = max(costs[method], costs[GLOO] + _NOISE)
    least = min(costs.values())
    return {method: cost - least for method, cost in costs.items()}


def _totals(costs: Penalties, points: Iterable[Point]) -> dict[Method, float]:
    rows = [costs[point] for point in points]
    return {method: sum(row[method] for row in rows) for method in sorted(rows[0])}


def _cheapest(costs: Penalties, points: Iterable[Point]) -> Method:
    """Return the method with the least total penalty. The most frequent winner may lose badly."""
    totals = _totals(costs, points)
    return min(totals, key=totals.__getitem__)


def _winners(costs: Penalties) -> dict[Point, Method]:
    """Pick a method for each point.

    Among methods within noise of each other the best overall wins, so noise creates no borders.
    """
    totals = _totals(costs, costs)
    return {
        point: min((m for m in totals if row[m] < _NOISE), key=totals.__getitem__)
        for point, row in costs.items()
    }


def quadtree(costs: Penalties) -> Decision:
    """Split the points into quadrants until each has one winner or the depth runs out."""
    winners = _winners(costs)

    def grow(points: list[Point], depth: int) -> Decision:
        method = _cheapest(costs, points)
        leaf = Decision(lambda _: method, 1)
        if depth == QUADTREE_DEPTH or len({winners[point] for point in points}) == 1:
            return leaf
        middle = [statistics.median_high(set(axis)) for axis in zip(*points, strict=True)]

        def quarter(point: Point) -> tuple[bool, bool]:
            return point.ranks < middle[0], point.size < middle[1]

        parts = {
            key: grow([point for point in points if quarter(point) == key], depth + 1)
            for key in set(map(quarter, points))
        }
        leaves = sum(part.leaves for part in parts.values())
        return Decision(lambda point: parts.get(quarter(point), leaf).choose(point), leaves)

    return grow(list(costs), 0)


def _attributes(point: Point) -> list[float]:
    """Return a point's features. The composite ones let one test draw a slanted border."""
    ranks, size = point
    return [ranks, size, ranks * size, size / ranks, ranks % 2 == 0, ranks & (ranks - 1) == 0]


def entropy_tree(costs: Penalties) -> Decision:
    """Fit a tree as C4.5 does: split by information gain, keep two cases a leaf, and prune."""
    winners, attributes = _winners(costs), list(map(_attributes, costs))
    tree = DecisionTreeClassifier(
        criterion="entropy", min_samples_leaf=2, ccp_alpha=0.01, random_state=0
    )
    tree.fit(attributes, [str(winners[point]) for point in costs])
    homes = dict(zip(costs, tree.apply(attributes), strict=True))
    methods = {
        leaf: _cheapest(costs, (point for point in costs if homes[point] == leaf))
        for leaf in set(homes.values())
    }
    return Decision(lambda point: methods[tree.apply([_attributes(point)])[0]], len(methods))


FITTERS: dict[str, Callable[[Penalties], Decision]] = {
    "entropy tree": entropy_tree,
    f"quadtree of depth {QUADTREE_DEPTH}": quadtree,
}


def fit(fitter: Callable[[Penalties], Decision], cells: Mapping[Point, PointTimings]) -> Decision:
    return fitter({point: adjusted_penalties(cell) for point, cell in cells.items()})


def held_out_penalties(
    fitter: Callable[[Penalties], Decision], cells: Mapping[Point, PointTimings]
) -> list[float]:
    """Cross-validate: return each point's penalty under a function fitted without it."""
    folds = {point: (2 * point.ranks + point.size.bit_length()) % _FOLDS for point in cells}
    found = []
    for fold in set(folds.values()):
        decision = fit(fitter, {p: cell for p, cell in cells.items() if folds[p] != fold})
        found += [penalties(cells[p])[decision.choose(p)] for p in cells if folds[p] == fold]
    return found
