"""Reads the learning curves of an experiment's trials."""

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


def read_curves(
    connection: sa.Connection, id: str, numbers: Sequence[int], metric: str
) -> list[Curve]:
    """Read one metric's curve for each trial. A long curve is thinned evenly, keeping its ends."""
    conditions = (results.c.experiment == id, results.c.trial.in_(numbers))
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
    query = sa.select(numbered.c.trial, numbered.c.step, numbered.c.metrics).where(
        sa.or_((total - position) % (total // _MAX_POINTS + 1) == 0, position == 1)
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
