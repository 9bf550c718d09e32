"""Holds a scheduler to an experiment's limits.

One rule ends a search well: a job is started only if its trial could still be trained to
`max_steps` within what is left. So new trials stop first, and the best ones get the remainder.
"""

import math
import statistics
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from sortedcontainers import SortedList

from rungway.common import size_limits
from rungway.search.budget.cost import CostBudget
from rungway.search.events import Event, Opened, Promoted, Recalled, Result, Stopped, Suggested
from rungway.search.samplers.proposer import Proposer
from rungway.search.schedulers.asha import AshaScheduler
from rungway.search.schedulers.base import Move, Outlook, Scheduler
from rungway.search.schedulers.extended import ExtendedScheduler
from rungway.search.search import Decision, OpenTrial, Search, SearchStatus
from rungway.spec.experiment import Limits

# Timings are noisy, and a winner that just misses the deadline is worth much less.
TIME_MARGIN = 1.3
_TIME_SLACK_SECONDS = 1.0
# Without `limits.failures`: code that never worked is ended early, code that has is given time.
_FAILURES_BEFORE_A_RESULT = 10
_FAILURES_AFTER_A_RESULT = 100


@dataclass(slots=True)
class TrialProgress:
    step: int = 0
    charged: int = 0  # the step that it is trained to, or that is set aside for it
    trained: int = 0  # past `step` if it went on to its next validation
    step_seconds: float | None = None
    standing: tuple[int, float, int] | None = None  # set while it waits


class LimitedSearch(Search):
    def __init__(
        self, scheduler: Scheduler, proposer: Proposer, limits: Limits, retrains: bool = False
    ) -> None:
        """`retrains` says that each job trains its trial from the start."""
        self._retrains = retrains
        self.proposer = proposer
        self.opened = 0
        self.underway = {}
        self._scheduler = scheduler
        self._limits = self._whole_limits = limits
        self._max_steps = scheduler.setup.max_steps
        self._search_status = SearchStatus(
            not scheduler.pauses and scheduler.next_stop(0, 0) < self._max_steps
        )
        self._charged = 0
        self._longest = 0  # of the trials that have completed
        self._cost_budget = CostBudget(limits.cost)
        self._has_result = False
        self._alive: dict[int, TrialProgress] = {}
        self._waiting: SortedList[tuple[int, float, int]] = SortedList()
        self._recent_step_seconds: deque[float] = deque(maxlen=31)

    @property
    def status(self) -> SearchStatus:
        self._search_status.fault = self._search_status.fault or self._scheduler.fault
        first = self._scheduler
        first = first.first if isinstance(first, ExtendedScheduler) else first
        if isinstance(first, AshaScheduler):
            self._search_status.early_rungs = first.early_rungs
        return self._search_status

    @property
    def steps(self) -> int:
        """The steps that trials have trained, or that are set aside for them."""
        return self._charged

    def hold_back(self, trials: int, steps: int, cost: float) -> None:
        """Leave this much of each limit unused. At least one trial is still trained."""
        whole = self._whole_limits
        left = {
            "trials": whole.trials and max(whole.trials - trials, 1),
            "steps": whole.steps and max(whole.steps - steps, 1),
        }
        self._limits = whole.model_copy(update=left)
        self._cost_budget.limit = (whole.cost or math.inf) - cost

    def observe(self, event: Event) -> None:
        self.proposer.observe(event)
        if isinstance(event, Recalled | Suggested):
            return
        self._scheduler.observe(event)
        if isinstance(event, Opened):
            self.opened += 1
            self._alive[event.trial] = TrialProgress(start := event.start_step, start, start)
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
            wanted = event.stop_step if self._scheduler.pauses else self._max_steps
            self._charge(progress, max(wanted, progress.charged))

    def _record(self, result: Result, progress: TrialProgress) -> None:
        del self.underway[result.trial]
        trained = result.step + result.overrun
        self._cost_budget.record(result, trained - (0 if self._retrains else progress.trained))
        progress.step, progress.trained = result.step, trained
        self._charge(progress, trained)
        if result.step_seconds is not None:
            progress.step_seconds = result.step_seconds
            self._recent_step_seconds.append(result.step_seconds)
            self._search_status.step_seconds = statistics.median_low(self._recent_step_seconds)
        self._count(result)
        if result.outcome == "reached":
            key = self._scheduler.setup.ordering.key(result.metrics)
            progress.standing = (-result.step, key, result.trial)
            self._waiting.add(progress.standing)
        else:
            del self._alive[result.trial]

    def _count(self, result: Result) -> None:
        self._has_result |= result.is_valid
        self._longest = max(self._longest, result.step * (result.outcome == "completed"))
        self._search_status.completed += result.outcome == "completed"
        status, has_failed = self._search_status, result.outcome == "failed"
        status.failures_in_a_row = status.failures_in_a_row + 1 if has_failed else 0
        # A trial that is too large says nothing against the code, and smaller ones may yet fit.
        status.faults_in_a_row = (
            status.faults_in_a_row + (not result.is_too_large) if has_failed else 0
        )
        limit = self._limits.failures
        never_worked = not self._has_result and status.faults_in_a_row >= _FAILURES_BEFORE_A_RESULT
        status.has_too_many_failures = (never_worked and not limit) or (
            status.failures_in_a_row >= (limit or _FAILURES_AFTER_A_RESULT)
        )

    def _charge(self, progress: TrialProgress, steps: int) -> None:
        self._charged += steps - progress.charged
        progress.charged = steps

    def decide(self, seconds_left: float = math.inf) -> Decision | None:
        outlook: Outlook = "closed" if self.closed_by(seconds_left) else "open"
        if self._is_short_of_time(seconds_left):
            outlook = "hurried"
        for move in self._scheduler.moves(outlook):
            if isinstance(move, Stopped) or self._can_finish(move.trial, seconds_left):
                return move
        if outlook == "open":
            return OpenTrial(self.opened, self._stop_within_steps(self.opened, 0))
        return self._next_best(seconds_left)

    def _next_best(self, seconds_left: float) -> Promoted | None:
        """Promote the best waiting trial if no winner is in sight, or a budget would go unused."""
        if not self._waiting:
            return None
        trial = self._waiting[0][2]
        is_only_candidate = not (self._search_status.completed or self.underway)
        has_spare = self.closed_by(seconds_left) in ("limits.time", "limits.cost")
        if not (is_only_candidate or (has_spare and self._can_finish(trial, seconds_left))):
            return None
        return self._promote(trial)

    def verdict(self, result: Result) -> Move | None:
        verdict = self._scheduler.verdict(result) if result.outcome == "reached" else None
        if isinstance(verdict, Promoted):
            return self._promote(verdict.trial, verdict.stop_step)
        return verdict

    def _promote(self, trial: int, stop_step: int | None = None) -> Promoted | None:
        step = self._alive[trial].step
        stop_step = self._stop_within_steps(trial, step, stop_step)
        return Promoted(trial, stop_step) if stop_step > step else None

    def _stop_within_steps(self, trial: int, step: int, wanted: int | None = None) -> int:
        paid = self._alive[trial].trained if trial in self._alive else step
        return int(min(wanted or self._scheduler.next_stop(trial, step), paid + self._steps_left()))

    def first_stop(self, start_step: int) -> int:
        return self._scheduler.next_stop(self.opened, start_step)

    def standings(self) -> Iterator[tuple[int, str | None]]:
        return ((trial, self._scheduler.standing(trial)) for _, _, trial in self._waiting)

    def exhaust_space(self) -> None:
        self._search_status.space_is_exhausted = True

    def closed_by(self, seconds_left: float = math.inf) -> str | None:
        if self._limits.trials and self.opened >= self._limits.trials:
            return "limits.trials"
        if self._search_status.has_timed_out:
            return "limits.timeout"
        if self._search_status.space_is_exhausted:
            return "the size of the space"
        if self.opened and self._limits.steps and self._steps_left() < self._scheduler.reserve:
            return "limits.steps"
        if self._is_short_of_time(seconds_left):
            return "limits.time"
        return "limits.cost" if self._is_short_of_money() else None

    def room_for_trials(self, seconds_left: float = math.inf) -> float:
        if self.closed_by(seconds_left):
            return 0
        scheduler, limits = self._scheduler, self._limits
        first = scheduler.next_stop(self.opened, 0) if scheduler.pauses else self._max_steps
        by_steps = (limits.steps or 2**53) - self._charged - self._max_steps
        return min((limits.trials or math.inf) - self.opened, max(by_steps, 0) // first + 1)

    def _steps_left(self) -> float:
        return self._limits.steps - self._charged if self._limits.steps else math.inf

    def _steps_to_finish(self, trial: int, step: int) -> int:
        """Count the steps that a trial has yet to train, including those that it repeats."""
        if self._max_steps == size_limits.STEPS:  # Trials end when their code does.
            return max(self._longest - step, 1)
        if not self._retrains:
            return self._max_steps - step
        total = 0
        while step < self._max_steps:
            step = self._scheduler.next_stop(trial, step)
            total += step
        return total

    def _seconds_to_finish(self, trial: int) -> float:
        progress = self._alive[trial]
        return self._steps_to_finish(trial, progress.step) * (progress.step_seconds or 0)

    def _can_finish(self, trial: int, seconds_left: float) -> bool:
        progress = self._alive[trial]
        return (
            self._max_steps - progress.trained <= self._steps_left()
            and self._seconds_to_finish(trial) <= seconds_left
            and self._cost_to_finish(trial) <= self._cost_left()
        )

    def _cost_to_finish(self, trial: int) -> float:
        return self._steps_to_finish(trial, self._alive[trial].step) * self._cost_budget.step_cost(
            trial
        )

    def _cost_left(self) -> float:
        owed = ((t, self._alive[t].charged - self._alive[t].step) for t in self.underway)
        return self._cost_budget.left(owed, self._search_status.step_seconds)

    def _is_short_of_money(self) -> bool:
        if not self._limits.cost:
            return False
        left, needed = self._cost_left(), self._scheduler.reserve * self._cost_budget.step_cost()
        if self._waiting:
            leaders = self._cost_to_finish(self._waiting[0][2])
            if leaders <= left or not self._search_status.completed:
                needed = max(needed, leaders + self._cost_budget.step_cost())
        return left < needed

    def _is_short_of_time(self, seconds_left: float) -> bool:
        if seconds_left == math.inf or not self._recent_step_seconds:
            return False
        needed = self._steps_to_finish(self.opened, 0) * self._search_status.step_seconds
        if self._waiting:
            leaders = self._seconds_to_finish(self._waiting[0][2])
            # A slow leader brings the end forward, unless it is too late for it anyway.
            if leaders <= seconds_left or not self._search_status.completed:
                needed = max(needed, leaders)
        return self._is_tight(needed, seconds_left)

    def _is_tight(self, seconds_needed: float, seconds_left: float) -> bool:
        slack = min(_TIME_SLACK_SECONDS, (self._limits.time or math.inf) / 10)
        return seconds_left < seconds_needed * TIME_MARGIN + slack
