"""The rules for `limits.cost`: what a worker costs, and how much a search has left to spend."""

import math
from collections.abc import Iterable

from rungway.common.usage import Prices, hourly_price
from rungway.search.events import Result
from rungway.spec.resources import Resources

# A winner that just misses the budget is worth much less.
COST_MARGIN = 1.15


def price_per_second(prices: Prices, rank: Resources, accelerators: Iterable[str | None]) -> float:
    """Return the price of a worker that has one rank for each entry of `accelerators`."""
    hourly = (
        hourly_price(prices, rank.cpus, rank.gpus_of(n), k) for n, k in enumerate(accelerators)
    )
    return math.fsum(hourly) / 3600


def affordable_seconds(money: float, per_second: float) -> float:
    """Return how long the money lasts. If it is overspent, the result is negative."""
    return money / per_second if per_second else math.copysign(math.inf, money)


def reserve(limit: float, per_second: float, step_seconds: float) -> float:
    """Return the amount left at which trials are asked to save, and no more jobs start."""
    return min(limit / 10, per_second * (step_seconds + 2))


class CostBudget:
    """Tracks what a search has spent, and estimates what its running jobs will add."""

    def __init__(self, limit: float | None) -> None:
        self.limit = limit or math.inf
        self._spent = 0.0
        self._steps = 0
        self._costs: dict[int, tuple[float, float]] = {}  # each trial's total, and its last step's

    def record(self, result: Result, steps: int) -> None:
        if self.limit == math.inf or not result.cost:
            return
        cost = result.cost - self._costs.get(result.trial, (0, 0))[0]
        self._spent += cost
        self._steps += steps
        self._costs[result.trial] = result.cost, cost / max(steps, 1)

    def step_cost(self, trial: int | None = None) -> float:
        """Estimate the cost of a step, with a margin. It is 0 until a result has had a cost."""
        if trial in self._costs:
            return COST_MARGIN * self._costs[trial][1]
        return COST_MARGIN * self._spent / max(self._steps, 1)

    def left(self, owed: Iterable[tuple[int, int]], step_seconds: float) -> float:
        """Return what is left once the `owed` steps of the running trials are paid for."""
        if self.limit == math.inf:
            return math.inf
        per_second = self.step_cost() / step_seconds if step_seconds else 0
        usable = self.limit - reserve(self.limit, per_second, step_seconds)
        return usable - self._spent - sum(steps * self.step_cost(t) for t, steps in owed)
