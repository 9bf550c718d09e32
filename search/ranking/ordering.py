"""Compares results according to an experiment's goals."""

import math
from dataclasses import dataclass

from rungway.common.goals import Goals
from rungway.search.ranking.ranks import Ranks, ResultKey, SortedRanks, breach_of
from rungway.wire import Metrics

_INFEASIBLE = 1e100


@dataclass(frozen=True)
class Ordering:
    """Turns metrics into sort keys, and creates the collections that rank them."""

    goals: Goals
    first_phase: int = 0
    """Under a tolerance, a step with at most this many results ranks by the first objective."""

    @property
    def sign(self) -> int:
        """1 if the first objective is minimised, and -1 if it is maximised."""
        return self.goals.sign(next(iter(self.goals.objectives)))

    def key(self, metrics: Metrics) -> float:
        """Return a result's sort key; lower is better. Compare only keys of the same step."""
        point = self.goals.point(metrics)
        if len(point) == 1 and not self.goals.constraints:
            return point[0]
        violation = self.goals.violation(metrics)
        capped = min(violation, _INFEASIBLE)
        key = ResultKey(_INFEASIBLE * (1 + capped) if violation else min(point[0], _INFEASIBLE / 2))
        key.point, key.violation, key.breach = point, violation, self.goals.breach(metrics)
        return key

    def ranks(self) -> Ranks:
        """Return an empty collection that ranks the results of one step."""
        if len(self.goals.objectives) > 1:
            from rungway.search.ranking.pareto import ParetoRanks  # It loads NumPy.

            return ParetoRanks(self.goals, self.first_phase)
        ranks = SortedRanks()
        ranks.sign = self.sign
        return ranks


def is_feasible(key: float) -> bool:
    """Return whether a key belongs to a valid result that meets every constraint."""
    return key < math.inf and not breach_of(key)
