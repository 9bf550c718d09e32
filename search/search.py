"""A scheduler held to an experiment's limits.

One rule ends a search well: work is handed out only if that trial could still be trained to
`max_steps` within what is left. So new trials stop first, and the best ones get the remainder.
"""

import math
import statistics
from collections import deque
from dataclasses import dataclass

from sortedcontainers import SortedList

from rungway.search.events import Event, Opened, Promoted, Result, Stopped
from rungway.search.ordering import Ordering
from rungway.search.schedulers.base import Scheduler
from rungway.spec.experiment import Limits

# Timings are noisy, and a winner that just misses the deadline is worth much less.
_TIME_MARGIN = 1.3
_TIME_SLACK_SECONDS = 1.0
# Without `limits.failures`: code that never worked is ended early, code that has is given time.
_FAILURES_BEFORE_A_RESULT = 10
_FAILURES_AFTER_A_RESULT = 100


@dataclass(frozen=True, slots=True)
class Open:
    """Open trial `trial`, once the sampler has given it parameters."""

    trial: int
    stop_step: int


@dataclass(slots=True)
class _Progress:
    step: int = 0
    charged: int = 0  # steps trained, or set aside for it
    step_seconds: float | None = None
    standing: tuple[int, float, int] | None = None  # set while it waits


class Search:
    def __init__(
        self, scheduler: Scheduler, ordering: Ordering, limits: Limits, max_steps: int
    ) -> None:
        self.scheduler = scheduler
        self.limits = limits
        self.opened = 0
        self.completed = 0
        self.failures_in_a_row = 0
        self.space_is_exhausted = False
        self.underway: dict[int, int] = {}
        """The trials that owe a result, each with its stop step."""
        self._ordering = ordering
        self._max_steps = max_steps
        self._charged = 0
        self._has_result = False
        self._alive: dict[int, _Progress] = {}
        self._waiting: SortedList[tuple[int, float, int]] = SortedList()
        self._recent_step_seconds: deque[float] = deque(maxlen=31)

    def observe(self, event: Event) -> None:
        self.scheduler.observe(event)
        if isinstance(event, Opened):
            self.opened += 1
            self._alive[event.trial] = _Progress()
        progress = self._alive[event.trial]
        if progress.standing:
            self._waiting.remove(progress.standing)
            progress.standing = None
        if isinstance(event, Result):
            self._record(event, progress)
        elif isinstance(event, Stopped):
            del self._alive[event.trial]
        else:
            self.underway[event.trial] = event.stop_step
            # A trial that cannot wait for steps to come free must have all of them set aside.
            self._charge(progress, event.stop_step if self.scheduler.pauses else self._max_steps)

    def _record(self, result: Result, progress: _Progress) -> None:
        del self.underway[result.trial]
        progress.step = result.step
        self._charge(progress, result.step)
        if result.step_seconds is not None:
            progress.step_seconds = result.step_seconds
            self._recent_step_seconds.append(result.step_seconds)
        self._has_result |= result.is_valid
        self.failures_in_a_row = self.failures_in_a_row + 1 if result.outcome == "failed" else 0
        self.completed += result.outcome == "completed"
        if result.outcome == "reached":
            progress.standing = (-result.step, self._ordering.key(result.metrics), result.trial)
            self._waiting.add(progress.standing)
        else:
            del self._alive[result.trial]

    def _charge(self, progress: _Progress, steps: int) -> None:
        self._charged += steps - progress.charged
        progress.charged = steps

    def decide(self, seconds_left: float = math.inf) -> Open | Promoted | None:
        """The job for a free worker. With none, and nothing underway, the search is over."""
        hurried = self._is_short_of_time(seconds_left)
        for promotion in self.scheduler.promotions(finishing=hurried):
            if self._can_finish(promotion.trial, seconds_left):
                return promotion
        if self.closed_by(seconds_left) is None:
            return Open(self.opened, int(min(self.scheduler.next_stop(0), self._steps_left())))
        # No more trials come. Settle the rungs from the bottom, each once all its trials are in.
        nearest_arrival = min(self.underway.values(), default=math.inf)
        for promotion in reversed(list(self.scheduler.promotions(finishing=True))):
            settled = self._alive[promotion.trial].step < nearest_arrival
            if settled and self._can_finish(promotion.trial, seconds_left):
                return promotion
        return self._next_best(seconds_left)

    def _next_best(self, seconds_left: float) -> Promoted | None:
        """The best waiting trial goes on if no winner is in sight, or time would go unused."""
        if not self._waiting:
            return None
        trial = self._waiting[0][2]
        is_last_hope = not (self.completed or self.underway)
        has_time = self.closed_by(seconds_left) == "limits.time"
        if not (is_last_hope or (has_time and self._can_finish(trial, seconds_left))):
            return None
        return self._within_steps(
            Promoted(trial, self.scheduler.next_stop(self._alive[trial].step))
        )

    def verdict(self, result: Result) -> Promoted | Stopped | None:
        """What becomes of a trial whose result was just observed; None leaves it as it is."""
        verdict = self.scheduler.verdict(result)
        return self._within_steps(verdict) if isinstance(verdict, Promoted) else verdict

    def _within_steps(self, promotion: Promoted) -> Promoted | None:
        step = self._alive[promotion.trial].step
        stop_step = int(min(promotion.stop_step, step + self._steps_left()))
        return Promoted(promotion.trial, stop_step) if stop_step > step else None

    def closed_by(self, seconds_left: float = math.inf) -> str | None:
        """What keeps new trials from opening, if anything does."""
        if self.limits.trials and self.opened >= self.limits.trials:
            return "limits.trials"
        if self.space_is_exhausted:
            return "the size of the space"
        if self.opened and self._steps_left() < self._max_steps:
            return "limits.steps"
        if self._is_short_of_time(seconds_left):
            return "limits.time"
        return None

    def room_for_trials(self, seconds_left: float = math.inf) -> float:
        """An upper bound on the trials that could open now."""
        if self.closed_by(seconds_left):
            return 0
        first = self.scheduler.next_stop(0) if self.scheduler.pauses else self._max_steps
        by_steps = (self.limits.steps or 2**53) - self._charged - self._max_steps
        return min((self.limits.trials or math.inf) - self.opened, max(by_steps, 0) // first + 1)

    @property
    def only_fails(self) -> bool:
        default = _FAILURES_AFTER_A_RESULT if self._has_result else _FAILURES_BEFORE_A_RESULT
        return self.failures_in_a_row >= (self.limits.failures or default)

    @property
    def step_seconds(self) -> float:
        """What a step has lately taken; 0 until one has been timed."""
        return statistics.median_low(self._recent_step_seconds or [0.0])

    def _steps_left(self) -> float:
        return self.limits.steps - self._charged if self.limits.steps else math.inf

    def _seconds_to_finish(self, progress: _Progress) -> float:
        return (self._max_steps - progress.step) * (progress.step_seconds or 0)

    def _can_finish(self, trial: int, seconds_left: float) -> bool:
        progress = self._alive[trial]
        return (
            self._max_steps - progress.step <= self._steps_left()
            and self._seconds_to_finish(progress) <= seconds_left
        )

    def _is_short_of_time(self, seconds_left: float) -> bool:
        if seconds_left == math.inf or not self._recent_step_seconds:
            return False
        needed = self._max_steps * self.step_seconds
        if self._waiting:
            leaders = self._seconds_to_finish(self._alive[self._waiting[0][2]])
            # A slow leader brings the end forward, unless it is too late for it anyway.
            if leaders <= seconds_left or not self.completed:
                needed = max(needed, leaders)
        slack = min(_TIME_SLACK_SECONDS, (self.limits.time or math.inf) / 10)
        return seconds_left < needed * _TIME_MARGIN + slack
