"""Reads the results that say how much each parameter matters, and words what is found."""

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from rungway import wire
from rungway.service.store.leaderboard import LeaderboardQuery, Question
from rungway.service.store.tables import results, trials
from rungway.spec.experiment import Spec

_MOST_TRIALS = 1500
_MOST_STEPS = 4
_FEWEST_LEADERS, _MOST_LEADERS = 5, 20
_LEAST_SHARE_FOR_AN_EDGE = 0.05


def importance_of(
    connection: sa.Connection, id: str, spec: Spec, step: int | None
) -> wire.Importance:
    """Estimate importance from the results up to `step`, or else from all."""
    import numpy as np

    from rungway.search.importance import edges, shares  # They load SciPy.

    rows = _read_trials(connection, id)
    steps = _steps_of([min(row.rank_step, step or math.inf) for row in rows], shares.FEWEST_RESULTS)
    scored = _scores(connection, id, spec, rows, steps)
    found = wire.Importance(
        shares={}, ranges={}, explained=0, step=steps[-1], trials=len(scored), edges=[], note=None
    )
    firsts = {scores[0] for _, scores in scored if math.isfinite(scores[0])}
    needed = max(shares.FEWEST_RESULTS, 2 * sum(p.size != 1 for p in spec.parameters.values()))
    if len(scored) < needed:
        clones = (
            ". Clones do not count, as several configurations trained each" * spec.is_population
        )
        found["note"] = (
            f"that takes {needed} configurations with a result, not {len(scored)}{clones}"
        )
        return found
    if len(firsts) < 2:
        return found | {"note": f"all results at step {steps[0]} are the same"}
    table = np.array([scores for _, scores in scored])
    estimate = shares.estimate_shares(spec.configurations, [params for params, _ in scored], table)
    found["explained"] = estimate.explained
    if estimate.explained < shares.LEAST_EXPLAINED:
        explained = f"the parameters explain only {estimate.explained:.0%} of the variation"
        return found | {"note": f"{explained}; the rest is noise, or needs more trials"}
    found["shares"] = dict(sorted(estimate.shares.items(), key=lambda item: -item[1]))
    found["ranges"] = {name: estimate.ranges[name] for name in found["shares"]}
    count = min(max(len(scored) // 10, _FEWEST_LEADERS), _MOST_LEADERS)
    leaders = LeaderboardQuery(connection.execute, id, spec.as_json(), Question()).page(0, count)
    if len(best := [each["params"] for each in leaders["items"]]) >= _FEWEST_LEADERS:
        names = [
            name for name, share in found["shares"].items() if share > _LEAST_SHARE_FOR_AN_EDGE
        ]
        found["edges"] = list(edges.edges_of(spec.configurations, best, names))
    return found


def _read_trials(connection: sa.Connection, id: str) -> list[Any]:
    """Read the trials that began afresh and have a step. Of many, it takes an even sample."""
    own = trials.c.experiment == id, trials.c.parent.is_(None), trials.c.step > 0
    count = connection.execute(sa.select(sa.func.count()).where(*own)).scalar_one()
    columns = (
        trials.c[name] for name in ("number", "params", "state", "step", "rank_step", "metrics")
    )
    query = sa.select(*columns).where(*own, trials.c.number % (count // _MOST_TRIALS + 1) == 0)
    return list(
        connection.execute(query.where(trials.c.state != "failed").order_by(trials.c.number))
    )


def _steps_of(reached: Sequence[float], fewest: int) -> list[int]:
    """Choose a step that nine trials in ten have reached, and some that fewer and fewer have."""
    furthest_first = sorted(map(int, reached), reverse=True)
    counts, count = [fewest], len(reached) * 9 // 10
    while count > fewest and len(counts) < _MOST_STEPS:
        counts.append(count)
        count //= 3
    return sorted({furthest_first[min(n, len(reached)) - 1] for n in counts if reached}) or [1]


def _scores(
    connection: sa.Connection, id: str, spec: Spec, rows: Sequence[Any], steps: Sequence[int]
) -> list[tuple[wire.Params, list[float]]]:
    """Return each configuration's mean score at each step: NaN if unknown, and inf if diverged."""
    query = sa.select(results.c.trial, results.c.step, results.c.metrics).where(
        results.c.experiment == id,
        results.c.trial.in_([row.number for row in rows]),
        results.c.step.in_(steps),
    )
    stored = {(trial, step): metrics for trial, step, metrics in connection.execute(query)}

    def score(row: Any, step: int) -> float:
        has_ended = row.step <= step and row.state in ("completed", "diverged")
        metrics = row.metrics if has_ended else stored.get((row.number, step), {})
        if spec.metric not in metrics:
            return math.nan
        value = spec.goals.score(spec.metric, metrics)
        return value if math.isfinite(value) else math.inf

    repeats = defaultdict(list)
    for row in rows:
        if not math.isnan((scores := [score(row, step) for step in steps])[0]):
            repeats[json.dumps(row.params, sort_keys=True)].append(scores)
    return [
        (json.loads(params), [statistics.fmean(each) for each in zip(*scores, strict=True)])
        for params, scores in repeats.items()
    ]
