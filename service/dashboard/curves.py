"""Reads the learning curves of an experiment's trials."""

import json
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa
from typing_extensions import TypedDict

from rungway import wire
from rungway.service.store.tables import results

_MAX_POINTS = 300


class Curve(TypedDict):
    number: int
    steps: list[int]
    values: list[wire.Value]
    total: int
    """How many values it had before it was thinned."""


def read_curves(
    connection: sa.Connection, id: str, numbers: Sequence[int], metric: str
) -> list[Curve]:
    """Read one metric's curve for each trial. A long curve is thinned evenly, keeping its ends."""
    # The steps that lack the metric go first, or thinning could leave only those.
    find = sa.func.instr if connection.dialect.name == "sqlite" else sa.func.strpos
    has_it = find(sa.cast(results.c.metrics, sa.Text), f"{json.dumps(metric)}:") > 0
    conditions = (results.c.experiment == id, results.c.trial.in_(numbers), has_it)
    numbered = (
        sa.select(
            results.c.trial,
            results.c.step,
            results.c.metrics,
            sa.func.row_number()
            .over(partition_by=results.c.trial, order_by=results.c.step)
            .label("position"),
            sa.func.count().over(partition_by=results.c.trial).label("total"),
        )
        .where(*conditions)
        .subquery()
    )
    position, total = numbered.c.position, numbered.c.total
    query = sa.select(numbered.c.trial, numbered.c.step, numbered.c.metrics, total).where(
        sa.or_((total - position) % (total // _MAX_POINTS + 1) == 0, position == 1)
    )
    found: dict[int, list[tuple[int, Any]]] = defaultdict(list)
    totals = {}
    for number, step, metrics, count in connection.execute(query.order_by(numbered.c.step)):
        totals[number] = count
        if metric in metrics:
            found[number].append((step, metrics[metric]))
    return [
        Curve(
            number=n,
            steps=[s for s, _ in found[n]],
            values=[v for _, v in found[n]],
            total=totals[n],
        )
        for n in numbers
        if n in found
    ]
