"""How results compare."""

import math
from dataclasses import dataclass

from rungway.common.goals import Goals
from rungway.search.ranking.ranks import Key, Ranks, SortedRanks, breach_of
from rungway.wire import Metrics

_INFEASIBLE = 1e100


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
