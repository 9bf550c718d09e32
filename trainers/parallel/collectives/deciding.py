"""Compressing a table of timings into a decision function: a quadtree, or an entropy tree."""

import statistics
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from sklearn.tree import DecisionTreeClassifier

from rungway.trainers.parallel.collectives.methods import GLOO, Method
from rungway.trainers.parallel.collectives.survey import Cell, Point

QUADTREE_DEPTH = 4
_NOISE = 0.05
_FOLDS = 5

Prices = Mapping[Point, Mapping[Method, float]]
"""How much slower than the best each method is, as a share."""


class Decision(NamedTuple):
    choose: Callable[[Point], Method]
    leaves: int


def penalties(cell: Cell) -> dict[Method, float]:
    best = min(timing.median for timing in cell.timings.values())
    return {method: max(seconds / best - 1, 0) for method, seconds in cell.seconds.items()}


def prices_of(cell: Cell) -> dict[Method, float]:
    """A method that is not clearly quicker than gloo's own is priced above that."""
    prices, own = penalties(cell), cell.timings[GLOO]
    for method in prices.keys() - {GLOO}:
        timing = cell.timings.get(method)
        if not (timing and timing.high < own.low and timing.median < own.median * (1 - _NOISE)):
            prices[method] = max(prices[method], prices[GLOO] + _NOISE)
    least = min(prices.values())
    return {method: price - least for method, price in prices.items()}


def _totals(prices: Prices, points: Iterable[Point]) -> dict[Method, float]:
    rows = [prices[point] for point in points]
    return {method: sum(row[method] for row in rows) for method in sorted(rows[0])}


def _cheapest(prices: Prices, points: Iterable[Point]) -> Method:
    """Not the most frequent winner, which may lose badly where it loses."""
    totals = _totals(prices, points)
    return min(totals, key=totals.__getitem__)


def _winners(prices: Prices) -> dict[Point, Method]:
    """Of those within noise of each other, the best over all, so that noise draws no borders."""
    totals = _totals(prices, prices)
    return {
        point: min((m for m in totals if row[m] < _NOISE), key=totals.__getitem__)
        for point, row in prices.items()
    }


def quadtree(prices: Prices) -> Decision:
    winners = _winners(prices)

    def grow(points: list[Point], depth: int) -> Decision:
        method = _cheapest(prices, points)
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

    return grow(list(prices), 0)


def _attributes(point: Point) -> list[float]:
    """The composite ones let a single test draw a slanted or a striped border."""
    ranks, size = point
    return [ranks, size, ranks * size, size / ranks, ranks % 2 == 0, ranks & (ranks - 1) == 0]


def entropy_tree(prices: Prices) -> Decision:
    """As C4.5 does, it splits by information gain, keeps two cases to a leaf, and prunes."""
    winners, attributes = _winners(prices), list(map(_attributes, prices))
    tree = DecisionTreeClassifier(
        criterion="entropy", min_samples_leaf=2, ccp_alpha=0.01, random_state=0
    )
    tree.fit(attributes, [str(winners[point]) for point in prices])
    homes = dict(zip(prices, tree.apply(attributes), strict=True))
    methods = {
        leaf: _cheapest(prices, (point for point in prices if homes[point] == leaf))
        for leaf in set(homes.values())
    }
    return Decision(lambda point: methods[tree.apply([_attributes(point)])[0]], len(methods))


FITTERS: dict[str, Callable[[Prices], Decision]] = {
    "entropy tree": entropy_tree,
    f"quadtree of depth {QUADTREE_DEPTH}": quadtree,
}


def fit(fitter: Callable[[Prices], Decision], cells: Mapping[Point, Cell]) -> Decision:
    return fitter({point: prices_of(cell) for point, cell in cells.items()})


def held_out_penalties(
    fitter: Callable[[Prices], Decision], cells: Mapping[Point, Cell]
) -> list[float]:
    """Each point's, under a function that was fitted without it."""
    folds = {point: (2 * point.ranks + point.size.bit_length()) % _FOLDS for point in cells}
    found = []
    for fold in set(folds.values()):
        decision = fit(fitter, {p: cell for p, cell in cells.items() if folds[p] != fold})
        found += [penalties(cells[p])[decision.choose(p)] for p in cells if folds[p] == fold]
    return found
