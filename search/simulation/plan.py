"""Works out what a spec would run, without running it."""

import bisect

from rungway.search.factory import make_scheduler
from rungway.search.schedulers.base import Scheduler
from rungway.search.schedulers.rungs import planned_steps
from rungway.spec.errors import Fault, SpecError
from rungway.spec.experiment import Spec
from rungway.spec.methods import PopulationSpec
from rungway.wire import Plan, Rung

_MOST_ROUNDS = 20  # of Hyperband's brackets, which then only repeat


def make_plan(spec: Spec) -> Plan:
    scheduler, warnings = make_scheduler(spec), spec.warnings()
    trials = _trials(spec, scheduler)
    if trials is None:
        trials = scheduler.round_size
        warnings.append(
            "the number of trials is known only as it runs; this shows their proportions"
        )
    brackets, total = _brackets(scheduler, trials)
    if scheduler.fault:
        raise SpecError(Fault("scheduler", scheduler.fault))
    if total > _cost(brackets):
        warnings.append("later brackets repeat these, and are counted but not listed")
    for bracket in brackets:
        for rung in bracket:
            rung["trials"] *= spec.repeats
    total *= spec.repeats
    if spec.finals:
        brackets.append([Rung(trials=spec.finals, steps=spec.max_steps)])
        total += spec.finals * spec.max_steps
    if spec.is_population:
        total = min(total, spec.limits.steps or total)
    return Plan(brackets=brackets, total_steps=total, warnings=warnings)


def _trials(spec: Spec, scheduler: Scheduler) -> int | None:
    if isinstance(spec.scheduler, PopulationSpec):
        return spec.scheduler.population
    limits = spec.limits.per_repeat(spec.repeats)
    finals = spec.finals or 0
    trials = limits.trials and limits.trials - finals
    bounds = [bound for bound in (trials, spec.most_configurations) if bound]
    if limits.steps:
        steps = limits.steps - finals * spec.max_steps
        affordable = bisect.bisect_right(
            range(1, steps + 1), steps, key=lambda n: _brackets(scheduler, n)[1]
        )
        bounds.append(max(1, affordable))
    return min(bounds, default=None)


def _brackets(scheduler: Scheduler, trials: int) -> tuple[list[list[Rung]], int]:
    """Return the first brackets, and the steps of all of them."""
    size = scheduler.round_size
    if trials <= size * _MOST_ROUNDS or len(scheduler.plan(2 * size)) == 1:
        brackets = scheduler.plan(trials)
        return brackets, _cost(brackets)
    rounds, rest = divmod(trials, size)
    brackets = scheduler.plan(size)
    return brackets, rounds * _cost(brackets) + _cost(scheduler.plan(rest))


def _cost(brackets: list[list[Rung]]) -> int:
    return sum(map(planned_steps, brackets))
