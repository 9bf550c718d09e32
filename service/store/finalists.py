"""Reads the trials of an experiment's finals, and ranks their configurations."""

import math
from typing import Any

import sqlalchemy as sa

from rungway.search.ranking.finalists import (
    FINAL,
    HOLDOUT,
    Finalist,
    Run,
    configuration_key,
    rank_finalists,
)
from rungway.service.store.lineage import Execute
from rungway.service.store.ranking import Query
from rungway.service.store.tables import trials

_Row = sa.Row[*tuple[Any, ...]]
is_repeated = trials.c.origin.in_([FINAL, HOLDOUT])


def read_finalists(
    execute: Execute, id: str, ranked: Query
) -> tuple[list[Finalist], dict[int, _Row]]:
    """Return the finalists in order, and the rows of `ranked` for their trials, by number.

    A trial that was opened after the latest finals competes with them, on its one value.
    """
    columns = (trials.c.number, trials.c.params, trials.c.origin, trials.c.state)
    own = sa.select(*columns).where(trials.c.experiment == id)
    # Those that were cut short, or that a later `max_steps` has outgrown, do not count.
    repeated = execute(own.where(is_repeated, trials.c.state != "stopped")).all()
    if not repeated:
        return [], {}
    entered = {configuration_key(row.params) for row in repeated}
    latest = max(row.number for row in repeated)
    complete = ranked.add_columns(trials.c.origin).where(trials.c.state == "completed")
    rows = {
        row.number: row
        for row in execute(complete)
        if row.number > latest or configuration_key(row.params) in entered
    }
    runs = [Run(row.number, row.params, row.origin, row.score) for row in rows.values()]
    # A training that ended without a row diverged, or broke a constraint.
    ended = ("completed", "diverged")
    runs += [
        Run(row.number, row.params, row.origin, math.inf if row.state in ended else None)
        for row in repeated
        if row.number not in rows
    ]
    return [each for each in rank_finalists(runs) if each.scores.keys() & rows.keys()], rows
