"""The leaderboard of a simulation."""

import dataclasses
import math
import statistics
from collections import defaultdict

from rungway.search.budget.repeats import configuration_of
from rungway.search.events import Opened, Result
from rungway.search.factory import make_ordering
from rungway.search.ranking.finalists import (
    FINAL,
    HOLDOUT,
    Finalist,
    Run,
    configuration_key,
    rank_finalists,
)
from rungway.search.ranking.leaderboard import leaderboard_order
from rungway.search.ranking.ordering import is_feasible
from rungway.search.simulation.simulator import Simulation, SimulationReport


def leaders(run: Simulation) -> list[SimulationReport]:
    """Rank the last reports as the service does: by step, then by value or the repeats' mean."""
    spec, sign = run.spec, make_ordering(run.spec).sign
    outcomes = {event.trial: event.outcome for event in run.events if isinstance(event, Result)}
    curves: dict[int, list[SimulationReport]] = defaultdict(list)
    for report in run.reports:
        curves[report.number].append(report)
    groups: dict[int, list[int]] = defaultdict(list)
    for trial, curve in curves.items():
        has_failed = outcomes.get(trial) in ("failed", "diverged")
        if not has_failed and spec.goals.is_eligible(curve[-1].metrics):
            groups[configuration_of(trial, spec.repeats)].append(trial)

    ranked, names = [], spec.goals.names
    for group in (group for group in groups.values() if len(group) == spec.repeats):
        step = min(
            spec.max_steps if outcomes.get(trial) == "completed" else curves[trial][-1].step
            for trial in group
        )
        there = [next(r for r in reversed(curves[trial]) if r.step <= step) for trial in group]
        best = min(there, key=lambda report: sign * report.value)
        mean = statistics.fmean(report.value for report in there)
        metrics = {name: statistics.fmean(r.metrics[name] for r in there) for name in names}
        ranked.append((step, dataclasses.replace(best, value=mean, metrics=metrics)))
    ranked.sort(key=lambda pair: (-pair[0], sign * pair[1].value, pair[1].number))
    order = leaderboard_order(spec.goals, [(step, report.metrics) for step, report in ranked])
    reports = [ranked[at][1] for at, _ in order]
    return _finalists_first(run, reports) if spec.finals else reports


def finalists_of(run: Simulation) -> list[Finalist]:
    """Rank the configurations that the finals trained again."""
    opened = {event.trial: event for event in run.events if isinstance(event, Opened)}
    ordering, runs = make_ordering(run.spec), []
    for event in run.events:
        if isinstance(event, Result) and event.outcome in ("completed", "diverged"):
            key = ordering.key(event.metrics) if event.is_valid else math.inf
            own = opened[event.trial]
            runs.append(
                Run(own.trial, own.params, own.origin, key if is_feasible(key) else math.inf)
            )
    repeated = [each for each in opened.values() if each.origin in (FINAL, HOLDOUT)]
    entered = {configuration_key(each.params) for each in repeated}
    return rank_finalists([each for each in runs if configuration_key(each.params) in entered])


def _finalists_first(run: Simulation, reports: list[SimulationReport]) -> list[SimulationReport]:
    finalists, first = finalists_of(run), []
    for finalist in finalists:
        own = [report for report in reports if report.number in finalist.scores]
        mean = statistics.fmean(report.value for report in own)
        first.append(dataclasses.replace(own[0], value=mean))
    grouped = {number for each in finalists for number in (*each.scores, *each.holdout)}
    return first + [report for report in reports if report.number not in grouped]
