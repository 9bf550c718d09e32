"""`limits.cost`, as a search plans for it: what is spent, and what the jobs underway will add."""

import math
from collections.abc import Iterable

from rungway.search.events import Result

# A winner that just misses the budget is worth much less.
_MARGIN = 1.15


def reserve(limit: float, per_second: float, step_seconds: float) -> float:
    """With so little left, trials are asked to save, and no more work is handed out."""
    return min(limit / 10, per_second * (step_seconds + 2))


class CostBudget:
    def __init__(self, limit: float | None) -> None:
        self.limit = limit or math.inf
        self._spent = 0.0
        self._steps = 0
        self._bills: dict[int, tuple[float, float]] = {}  # each trial's total, and its last step's

    def record(self, result: Result, steps: int) -> None:
        if self.limit == math.inf or not result.cost:
            return
        cost = result.cost - self._bills.get(result.trial, (0, 0))[0]
        self._spent += cost
        self._steps += steps
        self._bills[result.trial] = result.cost, cost / max(steps, 1)

    def step_cost(self, trial: int | None = None) -> float:
        """With a margin; 0 until a step has been billed."""
        if trial in self._bills:
            return _MARGIN * self._bills[trial][1]
        return _MARGIN * self._spent / max(self._steps, 1)

    def left(self, owed: Iterable[tuple[int, int]], step_seconds: float) -> float:
        """`owed`: the trials that are underway, each with the steps that are set aside for it."""
        if self.limit == math.inf:
            return math.inf
        per_second = self.step_cost() / step_seconds if step_seconds else 0
        usable = self.limit - reserve(self.limit, per_second, step_seconds)
        return usable - self._spent - sum(steps * self.step_cost(t) for t, steps in owed)
