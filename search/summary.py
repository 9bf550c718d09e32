"""The leaderboard of a simulation."""

import dataclasses
import math
import statistics
from collections import defaultdict

from rungway.search.events import Result
from rungway.search.factory import make_ordering
from rungway.search.simulator import Report, Simulation


def leaders(run: Simulation) -> list[Report]:
    """Last reports, ranked as the service ranks: by step, then by value, or the repeats' mean."""
    spec, sign = run.spec, make_ordering(run.spec).sign
    outcomes = {event.trial: event.outcome for event in run.events if isinstance(event, Result)}
    curves: dict[int, list[Report]] = defaultdict(list)
    for report in run.reports:
        curves[report.number].append(report)
    groups: dict[int, list[int]] = defaultdict(list)
    for trial, curve in curves.items():
        is_casualty = outcomes.get(trial) in ("failed", "diverged")
        if not is_casualty and math.isfinite(curve[-1].value):
            groups[trial // spec.repeats].append(trial)

    ranked = []
    for group in (group for group in groups.values() if len(group) == spec.repeats):
        step = min(
            spec.max_steps if outcomes.get(trial) == "completed" else curves[trial][-1].step
            for trial in group
        )
        there = [next(r for r in reversed(curves[trial]) if r.step <= step) for trial in group]
        best = min(there, key=lambda report: sign * report.value)
        mean = statistics.fmean(report.value for report in there)
        ranked.append((-step, sign * mean, best.number, dataclasses.replace(best, value=mean)))
    return [entry[-1] for entry in sorted(ranked)]
