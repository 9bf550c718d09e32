"""How results compare."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Protocol

from sortedcontainers import SortedList

from rungway.common.goals import Goals
from rungway.wire import Metrics

_INFEASIBLE = 1e100


class Key(float):
    """As a number it is the first objective's score, or far above all those if infeasible."""

    __slots__ = ("breach", "point", "violation")
    point: tuple[float, ...]
    violation: float
    breach: str


Entry = tuple[float, int]  # a result's key and its trial; the earlier trial wins a tie


class Ranks(Protocol):
    """The results at one step, best first. A new one may change the order of the others."""

    def add(self, entry: Entry, /) -> None: ...
    def index(self, entry: Entry, /) -> int: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Entry]: ...
    def __getitem__(self, index: int, /) -> Entry: ...

    def midrank(self, entry: Entry) -> float:
        """How many are better, and half of those that are as good."""

    def first_of(self, entries: Collection[Entry]) -> Entry:
        """`entries` are in the order of their keys."""

    def explain(self, entry: Entry, kept: int) -> str:
        """Why it is not among the first `kept`."""


class SortedRanks(SortedList[Entry]):
    """Under one objective, a result's key alone fixes its place."""

    sign = 1

    def midrank(self, entry: Entry) -> float:
        return sum(self.bisect_left((entry[0], edge)) for edge in (-(2**53), 2**53)) / 2

    def first_of(self, entries: Collection[Entry]) -> Entry:
        return next(iter(entries))

    def explain(self, entry: Entry, kept: int) -> str:
        return breach_of(entry[0]) or f"the cut was {self.sign * self[kept - 1][0]:.4g}"


def breach_of(key: float) -> str:
    return key.breach if isinstance(key, Key) else ""


@dataclass(frozen=True)
class Ordering:
    goals: Goals
    first_phase: int = 0
    """Under a tolerance, the results at a step that are ranked by the first objective alone."""

    @property
    def sign(self) -> int:
        return self.goals.sign(next(iter(self.goals.objectives)))

    def key(self, metrics: Metrics) -> float:
        """Lower is better. Only results at the same step are compared."""
        point = self.goals.point(metrics)
        if len(point) == 1 and not self.goals.constraints:
            return point[0]
        violation = self.goals.violation(metrics)
        worse = min(violation, _INFEASIBLE)
        key = Key(_INFEASIBLE * (1 + worse) if violation else min(point[0], _INFEASIBLE / 2))
        key.point, key.violation, key.breach = point, violation, self.goals.breach(metrics)
        return key

    def ranks(self) -> Ranks:
        if len(self.goals.objectives) > 1:
            from rungway.search.ranking.pareto import ParetoRanks  # It loads NumPy.

            return ParetoRanks(self.goals, self.first_phase)
        ranks = SortedRanks()
        ranks.sign = self.sign
        return ranks


def is_feasible(key: float) -> bool:
    return key < math.inf and not breach_of(key)
