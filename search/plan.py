"""What a spec would run, worked out without running it."""

import bisect

from rungway.search.factory import make_scheduler
from rungway.search.space import Space
from rungway.spec.experiment import Spec
from rungway.wire import Plan, Rung


def make_plan(spec: Spec) -> Plan:
    scheduler, limits = make_scheduler(spec), spec.limits
    warnings = spec.warnings()
    bounds = [bound for bound in (limits.trials, Space(spec.parameters).size()) if bound]
    if limits.steps:
        affordable = bisect.bisect_right(
            range(1, limits.steps + 1), limits.steps, key=lambda n: _cost(scheduler.plan(n))
        )
        bounds.append(max(1, affordable))
    if not bounds:
        bounds.append(spec.scheduler.eta ** (len(scheduler.plan(1)[0]) - 1))
        warnings.append(
            "the number of trials is known only as it runs; this shows their proportions"
        )
    brackets = scheduler.plan(min(bounds))
    return Plan(brackets=brackets, total_steps=_cost(brackets), warnings=warnings)


def _cost(brackets: list[list[Rung]]) -> int:
    total = 0
    for bracket in brackets:
        done = 0
        for rung in bracket:
            total += rung["trials"] * (rung["steps"] - done)
            done = rung["steps"]
    return total
