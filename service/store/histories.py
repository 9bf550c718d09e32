"""Writes trials with their metrics by step as JSON, in pieces that take little memory."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import sqlalchemy as sa

from rungway import wire
from rungway.service.store.tables import results

Snapshot = Callable[[], AbstractContextManager[sa.Connection]]
_STEPS_AT_ONCE = 500


def with_histories(snapshot: Snapshot, page: wire.Page[wire.TrialDetail]) -> Iterator[bytes]:
    """Yield the text of a page of records. Each history ends at its trial's `step`."""
    steps, text = _steps(snapshot, page["items"]), ['{"items":[']
    step = next(steps, None)
    for place, trial in enumerate(page["items"]):
        text.append(f'{"," * bool(place)}{json.dumps(trial)[:-1]},"history":[')
        comma = ""
        while step and step[0] == trial["number"]:
            if step[1] <= trial["step"]:
                # It is stored as JSON, and parsing that would be slow.
                text.append(f'{comma}{{"step":{step[1]},"metrics":{step[2]}}}')
                comma = ","
            step = next(steps, None)
            if len(text) > _STEPS_AT_ONCE:
                yield "".join(text).encode()
                text.clear()
        text.append("]}")
    yield "".join([*text, f'],"next":{json.dumps(page["next"])}}}']).encode()


def _steps(snapshot: Snapshot, trials: Sequence[wire.TrialDetail]) -> Iterator[Sequence[Any]]:
    """Read consecutive trials' results. No snapshot stays open for a slow client."""
    if not trials:
        return
    key = results.c.trial, results.c.step
    query = (
        sa.select(*key, sa.cast(results.c.metrics, sa.Text))
        .order_by(*key)
        .where(
            results.c.experiment == trials[0]["experiment_id"],
            results.c.trial <= trials[-1]["number"],
        )
    )
    after = trials[0]["number"], 0
    while True:
        with snapshot() as connection:
            rest = query.where(sa.tuple_(*key) > after)
            rows = connection.execute(rest.limit(_STEPS_AT_ONCE)).all()
        yield from rows
        if len(rows) < _STEPS_AT_ONCE:
            return
        after = rows[-1].trial, rows[-1].step
