"""Encodes an experiment's trials as one compact table."""

import json
import time
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from rungway.common.goals import Goals
from rungway.service.store.leaderboard import LeaderboardQuery, Question
from rungway.service.store.ranking import ranked_trials
from rungway.service.store.tables import attempts, trials

MAX_TRIALS = 20_000
_FIELDS = ("number", "state", "step", "seconds", "origin", "parent", "start_step")


def encode_table(connection: sa.Connection, id: str, spec: Mapping[str, Any]) -> str:
    """Return the trials as JSON rows, best first.

    A row is [[rank, mean score of its repeats, *_FIELDS], params, metrics]. Parameters and metrics
    are copied as stored, which is far quicker than parsing and encoding them again.
    """
    is_open = (
        attempts.c.experiment == id,
        attempts.c.trial == trials.c.number,
        attempts.c.outcome.is_(None),
    )
    elapsed = sa.select(time.time() - sa.func.min(attempts.c.started_at)).where(*is_open)
    running_seconds = sa.case((trials.c.state == "running", elapsed.scalar_subquery()))
    computed = {"seconds": trials.c.seconds + sa.func.coalesce(running_seconds, 0)}
    columns = (
        *(computed.get(name, trials.c[name]) for name in _FIELDS),
        *(sa.cast(trials.c[name], sa.Text) for name in ("params", "metrics")),
    )
    ranked = ranked_trials(id).with_only_columns(*columns).limit(MAX_TRIALS)
    rows = list(connection.execute(ranked))
    ranks: dict[int, tuple[int, float | None]]
    ranks = {row.number: (rank, None) for rank, row in enumerate(rows, start=1)}
    unranked = sa.select(*columns).where(trials.c.experiment == id, trials.c.score.is_(None))
    unranked = unranked.order_by(trials.c.number.desc())
    rows += connection.execute(unranked.limit(max(MAX_TRIALS - len(rows), 1000)))
    if spec.get("repeats", 1) > 1 or "finals" in spec or len(spec.get("objectives", ())) > 1:
        ranks = _leaderboard_ranks(connection, id, spec)
        rows.sort(key=lambda row: ranks.get(row.number, (MAX_TRIALS * 100,))[0])
    encode = json.JSONEncoder(separators=(",", ":")).encode
    lines = (
        f"[{encode([*ranks.get(row[0], (None, None)), *row[:-2]])},{row[-2]},{row[-1]}]"
        for row in rows
    )
    return f"[{','.join(lines)}]"


def _leaderboard_ranks(
    connection: sa.Connection, id: str, spec: Mapping[str, Any]
) -> dict[int, tuple[int, float | None]]:
    """Map each trial to its configuration's rank and mean score on the leaderboard."""
    sign = Goals.of(spec).sign(spec["metric"])
    standings = LeaderboardQuery(connection.execute, id, spec, Question()).page(0, MAX_TRIALS)[
        "items"
    ]
    return {
        int(repeat["trial_id"].rpartition("-")[2]): (each["rank"], sign * each["value"])
        for each in standings
        for repeat in each.get("repeats") or [each]
    }
