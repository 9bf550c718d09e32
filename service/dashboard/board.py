"""An experiment's trials as one table, and their curves."""

import json
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa
from typing_extensions import TypedDict

from rungway import wire
from rungway.common.goals import Goals
from rungway.service.store.leaderboard import Leaderboard, Question
from rungway.service.store.ranking import ranked_trials
from rungway.service.store.tables import attempts, results, trials

MOST_TRIALS = 20_000
_POINTS = 300
_PLAIN = ("number", "state", "step", "seconds", "origin", "parent", "start_step")


class Curve(TypedDict):
    number: int
    steps: list[int]
    values: list[wire.Value]


def table(connection: sa.Connection, id: str, spec: Mapping[str, Any]) -> str:
    """JSON rows, best first. Parameters and metrics are passed on as stored, which is far quicker.

    A row is [[rank, mean score of its repeats, *_PLAIN], params, metrics].
    """
    is_open = (
        attempts.c.experiment == id,
        attempts.c.trial == trials.c.number,
        attempts.c.outcome.is_(None),
    )
    ongoing = sa.select(time.time() - sa.func.min(attempts.c.started_at)).where(*is_open)
    unsettled = sa.case((trials.c.state == "running", ongoing.scalar_subquery()))
    own = {"seconds": trials.c.seconds + sa.func.coalesce(unsettled, 0)}
    columns = (
        *(own.get(name, trials.c[name]) for name in _PLAIN),
        *(sa.cast(trials.c[name], sa.Text) for name in ("params", "metrics")),
    )
    ranked = ranked_trials(id).with_only_columns(*columns).limit(MOST_TRIALS)
    rows = list(connection.execute(ranked))
    places: dict[int, tuple[int, float | None]]
    places = {row.number: (rank, None) for rank, row in enumerate(rows, start=1)}
    others = sa.select(*columns).where(trials.c.experiment == id, trials.c.score.is_(None))
    others = others.order_by(trials.c.number.desc())
    rows += connection.execute(others.limit(max(MOST_TRIALS - len(rows), 1000)))
    if spec.get("repeats", 1) > 1 or len(spec.get("objectives", ())) > 1:
        places = _places(connection, id, spec)
        rows.sort(key=lambda row: places.get(row.number, (MOST_TRIALS * 100,))[0])
    encode = json.JSONEncoder(separators=(",", ":")).encode
    lines = (
        f"[{encode([*places.get(row[0], (None, None)), *row[:-2]])},{row[-2]},{row[-1]}]"
        for row in rows
    )
    return f"[{','.join(lines)}]"


def _places(
    connection: sa.Connection, id: str, spec: Mapping[str, Any]
) -> dict[int, tuple[int, float | None]]:
    repeats, sign = spec.get("repeats", 1), Goals.of(spec).sign(spec["metric"])
    standings = Leaderboard(connection.execute, id, spec, Question()).page(0, MOST_TRIALS)["items"]
    return {
        each["number"] // repeats * repeats + repeat: (each["rank"], sign * each["value"])
        for each in standings
        for repeat in range(repeats)
    }


def curves(connection: sa.Connection, id: str, numbers: Sequence[int], metric: str) -> list[Curve]:
    """A long one is thinned evenly, and keeps its ends."""
    same = (results.c.experiment == id, results.c.trial.in_(numbers))
    numbered = (
        sa.select(
            results.c.trial,
            results.c.step,
            results.c.metrics,
            sa.func.row_number()
            .over(partition_by=results.c.trial, order_by=results.c.step)
            .label("place"),
            sa.func.count().over(partition_by=results.c.trial).label("total"),
        )
        .where(*same)
        .subquery()
    )
    place, total = numbered.c.place, numbered.c.total
    query = sa.select(numbered.c.trial, numbered.c.step, numbered.c.metrics).where(
        sa.or_((total - place) % (total // _POINTS + 1) == 0, place == 1)
    )
    found: dict[int, list[tuple[int, Any]]] = defaultdict(list)
    for number, step, metrics in connection.execute(query.order_by(numbered.c.step)):
        if metric in metrics:
            found[number].append((step, metrics[metric]))
    return [
        Curve(number=n, steps=[s for s, _ in found[n]], values=[v for _, v in found[n]])
        for n in numbers
        if n in found
    ]
