"""Says of each result how it stands to the Pareto front."""

import math
from collections.abc import Mapping
from typing import Any, Literal

import sqlalchemy as sa
from typing_extensions import TypedDict

from rungway import wire
from rungway.common.goals import Goals
from rungway.service.dashboard.trial_table import MAX_TRIALS, members_of
from rungway.service.store.leaderboard import LeaderboardQuery, Question
from rungway.service.store.ranking import is_sound
from rungway.service.store.tables import trial_id, trials

_MOST_DOTS = 2000


class Dot(TypedDict):
    """A result off the front. Under repeats, a feasible one is a configuration's mean."""

    trial_id: str
    number: int
    step: int
    metrics: wire.Metrics
    kind: Literal["dominated", "trained less", "infeasible"]


class Front(TypedDict):
    pareto: wire.Pareto | None
    dots: list[Dot]
    left_out: int
    """The trials that are in neither: failed, without all results yet, or beyond the sample."""


def front_of(connection: sa.Connection, id: str, spec: Mapping[str, Any]) -> Front:
    board, goals = LeaderboardQuery(connection.execute, id, spec, Question()), Goals.of(spec)
    page, furthest = board.page(0, MAX_TRIALS), board.furthest_count
    front = page["pareto"]["front"] if "pareto" in page else []

    def dot(number: int, step: int, metrics: wire.Metrics, kind: Any) -> Dot:
        own = {name: metrics[name] for name in goals.names if name in metrics}
        return Dot(trial_id=trial_id(id, number), number=number, step=step, metrics=own, kind=kind)

    dots = []
    for each in page["items"]:
        kind = "dominated" if each["rank"] <= furthest else "trained less"
        if each.get("front") != 1 or kind != "dominated":
            dots.append(
                (dot(each["number"], each["step"], each["metrics"], kind), members_of(each))
            )
    query = sa.select(trials.c.number, trials.c.step, trials.c.metrics)
    for row in connection.execute(query.where(*is_sound(id), trials.c.score.is_(None))):
        if goals.violation(row.metrics):
            dots.append((dot(*row, "infeasible"), [row.number]))
    dots = dots[:: math.ceil(len(dots) / _MOST_DOTS) or 1]
    shown = sum(len(members) for _, members in dots) + sum(len(members_of(e)) for e in front)
    total = connection.execute(sa.select(sa.func.count()).where(trials.c.experiment == id))
    return Front(
        pareto=page.get("pareto"),
        dots=[each for each, _ in dots],
        left_out=total.scalar_one() - shown,
    )
