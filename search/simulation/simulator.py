"""Runs a search on simulated workers, in simulated time."""

import heapq
import inspect
import itertools
import math
import random
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from rungway.common import size_limits
from rungway.common.usage import DEFAULT_PRICES
from rungway.search.budget.cost import affordable_seconds, price_per_second
from rungway.search.budget.elastic_scaling import choose_world_size
from rungway.search.budget.retries import may_retry
from rungway.search.events import Event, Opened, Promoted, Result
from rungway.search.factory import make_search
from rungway.search.samplers.proposer import Proposal
from rungway.search.search import OpenTrial
from rungway.search.seeds import derive_generator, derive_seed
from rungway.spec.errors import Fault, SpecError
from rungway.spec.experiment import Spec, parse_spec
from rungway.wire import Params, to_value

Curve = Callable[..., Iterable[tuple[float | Mapping[str, float], float]]]
_Outcome = Literal["reached", "completed", "diverged", "failed", "lost"]
_REGROUP_SECONDS = 10  # for new gangs to start, and to lay their models out


class SimulationError(RuntimeError):
    """The search failed, as it would have on the service."""


@dataclass(frozen=True, slots=True)
class SimulationReport:
    time: float
    number: int
    step: int
    value: float
    params: Params
    metrics: Mapping[str, float] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Conditions:
    workers: int = 4
    seconds: float = math.inf
    stragglers: float = 0
    losses: float = 0
    speedup: float = 1.5

    def __post_init__(self) -> None:
        if type(self.workers) is not int or self.workers < 1:
            raise ValueError(f"workers must be a whole number of 1 or more, not {self.workers!r}")
        if not self.seconds > 0:
            raise ValueError(f"seconds must be above 0, not {self.seconds!r}")
        if not 0 <= self.stragglers < math.inf:
            raise ValueError(f"stragglers must be 0 or more, not {self.stragglers!r}")
        if not 0 <= self.losses < 1:
            raise ValueError(f"losses is a chance from 0 to below 1, not {self.losses!r}")
        if not 1 <= self.speedup <= 2:
            raise ValueError(f"speedup is a factor from 1 to 2, not {self.speedup!r}")


@dataclass
class _Trial:
    params: Params
    inherited: list[Params]  # what its ancestors trained with, step by step
    ancestor: int
    step: int  # where its next job starts
    reported: int
    price: float  # of a second
    metrics: dict[str, float] = field(default_factory=dict)
    seconds: float = 0
    cost: float = 0
    # The total seconds and cost at each step.
    clocks: dict[int, tuple[float, float]] = field(default_factory=dict)
    worker_failures: int = 0
    is_too_large: bool = False
    pairs: list[Any] = field(default_factory=list)  # drawn so far
    rest: Iterable[Any] | None = None


def simulate(
    spec: Mapping[str, Any],
    curve: Curve,
    workers: int = 4,
    seconds: float = math.inf,
    *,
    stragglers: float = 0,
    losses: float = 0,
    speedup: float = Conditions.speedup,
) -> list[SimulationReport]:
    """Run `spec`'s own scheduler and sampler, and return every report in order of time.

    `curve(params)` gives one `(value, seconds)` pair for each step; the value may be a dict of
    metrics. The simulation ends with the search, or is cut off at `seconds`. `stragglers` slows
    each job by a factor of 1 + |z|, where z is normal with that standard deviation. `losses` is the
    chance that a step loses its worker.
    With a range of ranks, a worker has the fewest, and twice the ranks are `speedup` times as fast.
    """
    conditions = Conditions(workers, seconds, stragglers, losses, speedup)
    return Simulation(simulated_spec(spec, conditions), curve, conditions).run().reports


def simulated_spec(document: Mapping[str, Any], conditions: Conditions) -> Spec:
    filled = {"trial": {"function": "simulated:curve"}, **document}
    spec = parse_spec(filled, needs_limits=conditions.seconds == math.inf)
    if spec.scheduler.name == "league":
        raise SpecError(Fault("scheduler", "a curve plays no matches; simulate pbt instead"))
    if spec.warm_start:
        raise SpecError(Fault("warm_start", "a simulation has no earlier experiments; remove it"))
    return spec


class Simulation:
    """One simulated search. Pausing and sampling take no time, and a lost job starts over."""

    def __init__(self, spec: Spec, curve: Curve, conditions: Conditions) -> None:
        self.spec = spec
        self.search = make_search(spec)
        self.events: list[Event] = []
        self.reports: list[SimulationReport] = []
        self.now = 0.0
        self.busy_seconds = 0.0
        self._curve = curve
        self._extras = inspect.signature(curve).parameters.keys() & {"seed", "inherited"}
        self._conditions = conditions
        self._measured = spec.measures(("seconds", "cost"))
        self._wanted = [name for name in spec.goals.names if name not in self._measured]
        self._held = None if spec.apply else spec.with_applied({}).resources
        self._workers = min(conditions.workers, spec.limits.concurrent or conditions.workers)
        self._deadline = spec.limits.time or math.inf
        self._end = min(conditions.seconds, self._deadline)
        self._money = spec.limits.cost or math.inf
        self._random: random.Random = derive_generator(spec.seed, "simulation")
        self._trials: dict[int, _Trial] = {}
        self._running: list[tuple[float, int, _Outcome, float | None]] = []
        self._queue: deque[int] = deque()
        self._world_size = spec.resources.world_sizes[0]
        self._scale = 1.0  # the number of simulated workers that each job occupies
        self.last_error: Exception | None = None

    def run(self) -> "Simulation":
        while True:
            while len(self._running) < self._workers and self._start_job():
                self._check()
            self._check()
            self._rescale()
            if not self._running:
                break
            until = min(self._running[0][0], self._end)
            until = self._spend(until) if self.spec.limits.cost else until
            self.busy_seconds += (until - self.now) * len(self._running) * self._scale
            if self._running[0][0] > self._end:
                break
            self.now, number, outcome, step_seconds = heapq.heappop(self._running)
            self._finish_job(number, outcome, step_seconds)
            self._check()
        if self._running:
            self.now = self._end
        results = [event for event in self.events if isinstance(event, Result)]
        if results and not self._running and not any(result.is_valid for result in results):
            raise self._failure("no trial gave a valid result")
        self.reports = sorted(
            (report for report in self.reports if report.time <= self._end), key=lambda r: r.time
        )
        return self

    def _spend(self, until: float) -> float:
        """Pay for the time up to `until`, and return that time or when the money runs out."""
        rate = self._scale * sum(self._trials[job[1]].price for job in self._running)
        if (spent_at := self.now + affordable_seconds(self._money, rate)) < until:
            until = self._end = spent_at
        self._money -= (until - self.now) * rate
        return until

    def _slowness(self, scale: float) -> float:
        return math.pow(self._conditions.speedup, -math.log2(scale))

    def _rescale(self) -> None:
        """Move the running jobs to the world size that the service would choose."""
        options = self.spec.resources.world_sizes
        if len(options) == 1 or not self._running:
            return
        room = options[0] * self._conditions.workers / len(self._running)
        left = min(max(self._running)[0], self._deadline) - self.now
        chosen = choose_world_size(
            options, self._world_size, lambda size: size <= room, left, size_limits.SCALE_UP_SECONDS
        )
        if chosen == self._world_size:
            return
        self._world_size, scale = chosen, chosen / options[0]
        factor, self._scale = self._slowness(scale) / self._slowness(self._scale), scale

        def moved(time: float) -> float:
            return self.now + _REGROUP_SECONDS + (time - self.now) * factor

        self._running = sorted((moved(job[0]), *job[1:]) for job in self._running)
        self.reports = [
            replace(report, time=moved(report.time)) if report.time > self.now else report
            for report in self.reports
        ]

    def _check(self) -> None:
        """Raise if the search has failed."""
        search_status = self.search.status
        if search_status.fault:
            raise SimulationError(search_status.fault)
        if search_status.has_too_many_failures:
            raise self._failure(f"{search_status.failures_in_a_row} trials in a row failed")

    def _failure(self, message: str) -> SimulationError:
        cause = f"; the curve raised {self.last_error!r}" if self.last_error else ""
        error = SimulationError(message + cause)
        error.__cause__ = self.last_error
        return error

    def _observe(self, event: Event) -> None:
        self.events.append(event)
        self.search.observe(event)

    def _start_job(self) -> bool:
        if self._queue:
            self._train(self._queue.popleft(), in_place=False)
            return True
        decision = self.search.decide(self._deadline - self.now)
        if isinstance(decision, OpenTrial):
            proposal = self._propose() if decision.needs_proposal else None
            if decision.needs_proposal and proposal is None:
                self.search.exhaust_space()
            else:
                self._open(self.search.open(decision, proposal))
        elif decision:
            self._observe(decision)
            if isinstance(decision, Promoted):
                self._train(decision.trial, in_place=False)
        return decision is not None

    def _propose(self) -> Proposal | None:
        try:
            return self.search.proposer.task()()
        except Exception as error:
            raise SimulationError(f"the sampler failed: {error!r}") from error

    def _open(self, opened: Opened) -> None:
        self._observe(opened)
        start = opened.start_step
        held = (
            self._held or self.spec.with_applied(self.spec.applied_params(opened.params)).resources
        )
        price = price_per_second(DEFAULT_PRICES, held, [None] * held.world_sizes[0])
        trial = _Trial(opened.params, [], opened.trial, start, start, price)
        if opened.parent is not None:
            parent = self._trials[opened.parent]
            trial.ancestor, trial.clocks = (
                parent.ancestor,
                {start: parent.clocks.get(start, (0, 0))},
            )
            trial.inherited = parent.inherited + [parent.params] * (start - len(parent.inherited))
        self._trials[opened.trial] = trial
        self._train(opened.trial, in_place=False)

    def _pair(self, trial: _Trial, step: int) -> Any:
        """Return a step's value and seconds, or None after the curve's end. It may raise."""
        if trial.rest is None:
            seed = derive_seed(self.spec.seed, "trial", trial.ancestor)
            extras = {"seed": seed, "inherited": list(trial.inherited)}
            given = {name: extras[name] for name in self._extras}
            trial.rest = iter(self._curve(dict(trial.params), **given))
        trial.pairs += itertools.islice(trial.rest, max(0, step - len(trial.pairs)))
        return trial.pairs[step - 1] if step <= len(trial.pairs) else None

    def _train(self, number: int, in_place: bool) -> None:
        trial, stop_step = self._trials[number], self.search.underway[number]
        start = trial.step if in_place or self.spec.trial.can_pause else 0
        slowness = 1 + abs(self._random.gauss(0, self._conditions.stragglers))
        slowness *= self._slowness(self._scale)
        outcome: _Outcome = "completed" if stop_step == self.spec.max_steps else "reached"
        time, steps = self.now, 0
        for step in range(start + 1, stop_step + 1):
            try:
                pair = self._pair(trial, step)
            except Exception as error:
                self.last_error, outcome = error, "failed"
                trial.is_too_large = "OutOfMemoryError" in type(error).__name__
                break
            if pair is None:
                outcome = "completed" if trial.reported > len(trial.inherited) else "failed"
                break
            metrics, seconds = self._checked(pair, step)
            time, steps = time + seconds * slowness, steps + 1
            if trial.seconds + time - self.now > (self.spec.limits.trial_time or math.inf):
                time, outcome = (
                    self.now + (self.spec.limits.trial_time or 0) - trial.seconds,
                    "failed",
                )
                break
            if self._conditions.losses and self._random.random() < self._conditions.losses:
                outcome = "lost"
                break
            if step > trial.reported:
                trial.reported = step
                trial.metrics = self._accounted(trial, step, seconds * slowness) | metrics
                value = trial.metrics[self.spec.metric]
                self.reports.append(
                    SimulationReport(time, number, step, value, trial.params, trial.metrics)
                )
            if self.spec.goals.diverged(metrics):
                outcome = "diverged"
                break
        elapsed = time - self.now
        trial.seconds += elapsed * (outcome != "lost")
        trial.cost += elapsed * trial.price * self._scale
        heapq.heappush(self._running, (time, number, outcome, elapsed / steps if steps else None))

    def _checked(self, pair: Any, step: int) -> tuple[dict[str, float], float]:
        try:
            value, seconds = pair
            named = value if isinstance(value, Mapping) else {(*self._wanted, "value")[0]: value}
            metrics, seconds = {name: float(each) for name, each in named.items()}, float(seconds)
        except (TypeError, ValueError):
            message = f"a curve gives (value, seconds) pairs, but step {step} is {pair!r:.60}"
            raise SimulationError(message) from None
        if not 0 < seconds < math.inf:
            message = f"a step takes more than 0 seconds, but step {step} takes {seconds}"
            raise SimulationError(message)
        if missing := [name for name in self._wanted if name not in metrics]:
            raise SimulationError(f"step {step} has no {missing[0]}; give a dict as its value")
        return metrics, seconds

    def _accounted(self, trial: _Trial, step: int, seconds: float) -> dict[str, float]:
        if not self._measured:
            return {}
        before = trial.clocks.get(step - 1, (0, 0))
        trial.clocks[step] = before[0] + seconds, before[1] + seconds * trial.price * self._scale
        totals = dict(zip(("seconds", "cost"), trial.clocks[step], strict=True))
        return {name: totals[name] for name in self._measured}

    def _finish_job(self, number: int, outcome: _Outcome, step_seconds: float | None) -> None:
        trial = self._trials[number]
        if outcome == "lost":
            trial.worker_failures += 1
            if may_retry(trial.worker_failures, self.spec.limits):
                self._queue.append(number)
                return
            outcome = "failed"
        trial.step, trial.worker_failures = trial.reported, 0
        metrics = {name: to_value(value) for name, value in trial.metrics.items()}
        result = Result(number, trial.step, outcome, metrics, step_seconds, True, trial.cost)
        result = replace(result, is_too_large=True) if trial.is_too_large else result
        self._observe(result)
        if outcome != "reached":
            trial.pairs, trial.rest = [], ()
        verdict = self.search.verdict(result)
        if verdict:
            self._observe(verdict)
        if isinstance(verdict, Promoted):
            self._train(verdict.trial, in_place=verdict.trial == number)
