"""The leaderboard of a simulation."""

import dataclasses
import statistics
from collections import defaultdict

from rungway.search.budget.repeats import configuration_of
from rungway.search.events import Result
from rungway.search.factory import make_ordering
from rungway.search.ranking.leaderboard import leaderboard_order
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
    return [ranked[at][1] for at, _ in order]
