"""Tracks how much of `limits.time` and `limits.cost` an experiment has used."""

import math

from rungway.search.budget.cost import affordable_seconds, reserve
from rungway.search.search import Search
from rungway.service.engine.job_queue import JobQueue
from rungway.service.store.rows import ExperimentRow
from rungway.spec.experiment import Limits

_CUTOFF_SECONDS = 0.5  # With money for no more than these few ticks, trials are cut off.


class LimitTracker:
    """Each limit acts twice: near it, trials are asked to save, and at it they are cut off."""

    def __init__(self, row: ExperimentRow, limits: Limits, search: Search, queue: JobQueue) -> None:
        self.unsaved_seconds = 0.0
        """Time that is not in the row yet, so that a tick seldom costs a write."""
        self.is_near_cost_limit = False
        self._row = row
        self._limits = limits
        self._search = search
        self._queue = queue
        self.check_timeout()

    @property
    def _seconds_used(self) -> float:
        return self._row.seconds + self.unsaved_seconds

    @property
    def seconds_left(self) -> float:
        """The time until trials are asked to save, which is about a step before the limit."""
        if (limit := self._limits.time) is None:
            return math.inf
        return limit - min(limit / 10, self._search.status.step_seconds + 1) - self._seconds_used

    def save_clock(self) -> None:
        self._row.seconds, self.unsaved_seconds = self._seconds_used, 0

    def check_timeout(self) -> None:
        """Let no trial open once `limits.timeout` has passed."""
        self._search.status.has_timed_out = self._seconds_used >= (self._limits.timeout or math.inf)

    def check(self) -> bool:
        """Update `is_near_cost_limit`, and return whether trials must be cut off at once."""
        self.check_timeout()
        is_late = self._seconds_used >= (self._limits.time or math.inf)
        if not (limit := self._limits.cost):
            return is_late
        attempts, workers = self._queue.running.values(), self._queue.workers
        left = limit - (self._row.usage or {}).get("cost", 0) - sum(a.meter.cost for a in attempts)
        rate = sum(workers[id].price for id in {attempt.row.worker for attempt in attempts})
        is_spent = affordable_seconds(left, rate) <= _CUTOFF_SECONDS
        if is_spent or left <= reserve(limit, rate, self._search.status.step_seconds):
            self.is_near_cost_limit = True
        return is_spent or is_late

    def ending_limit(self) -> str | None:
        """Name the limit that ends the search."""
        if self.seconds_left <= 0:
            return "limits.time"
        closed_by = self._search.closed_by(self.seconds_left)
        return "limits.cost" if self.is_near_cost_limit else closed_by
