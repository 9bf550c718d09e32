"""Encodes an experiment's trials as one compact table, with what the leaderboard says of each."""

import json
import time
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from rungway import wire
from rungway.common.goals import Goals
from rungway.service.store.leaderboard import LeaderboardQuery, Question, is_in_index_order
from rungway.service.store.ranking import ranked_trials
from rungway.service.store.tables import attempts, trials

MAX_TRIALS = 20_000
_FIELDS = ("number", "state", "step", "seconds", "origin", "parent", "start_step")


def encode_table(connection: sa.Connection, id: str, spec: Mapping[str, Any]) -> str:
    """Return the trials as JSON rows, best first.

    A row is [[rank, mean, breach, *_FIELDS], params, metrics]. The mean is that of the trial's
    repeats, and the breach names the constraints that it breaks. Parameters and metrics are copied
    as stored, which is far quicker than parsing and encoding them again.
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
    query = sa.select(*columns).where(trials.c.experiment == id, trials.c.score.is_(None))
    query = query.order_by(trials.c.number.desc()).limit(max(MAX_TRIALS - len(rows), 1000))
    rows += (unranked := connection.execute(query).all())
    goals, breaches = Goals.of(spec), {}
    if goals.constraints:
        breaches = {row.number: goals.breach(json.loads(row[-1])) or None for row in unranked}
    if not is_in_index_order(spec):
        board = LeaderboardQuery(connection.execute, id, spec, Question()).page(0, MAX_TRIALS)
        ranks = {
            number: (each["rank"], each["value"] if "repeats" in each else None)
            for each in board["items"]
            for number in members_of(each)
        }
        # Of a configuration's repeats, the one that stands for it comes first.
        order = {number: at for at, number in enumerate(ranks)}
        rows.sort(key=lambda row: order.get(row.number, len(order)))
    table = [[*ranks.get(r[0], (None, None)), breaches.get(r[0]), *r[:-2]] for r in rows]
    encode = json.JSONEncoder(separators=(",", ":")).encode
    lines = (f"[{encode(own)},{row[-2]},{row[-1]}]" for own, row in zip(table, rows, strict=True))
    return f"[{','.join(lines)}]"


def members_of(standing: wire.Standing) -> list[int]:
    """Return the numbers of the trials behind one entry of the leaderboard."""
    ids = [each["trial_id"] for each in standing.get("repeats", ())] or [standing["trial_id"]]
    return [int(id.rpartition("-")[2]) for id in ids]
