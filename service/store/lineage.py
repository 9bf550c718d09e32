"""Adds up the usage that clones inherit from their ancestors."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import sqlalchemy as sa

from rungway.common.usage import sum_usage
from rungway.service.store.tables import attempts, trials
from rungway.wire import Usage

Execute = Callable[[sa.Executable], sa.Result[*tuple[Any, ...]]]


def inherited_usage(execute: Execute, experiment: str) -> dict[int, Usage]:
    """Return, for each clone, what its ancestors used up to the step that it was copied at."""
    clones = sa.select(trials.c.number, trials.c.parent, trials.c.start_step).where(
        trials.c.experiment == experiment, trials.c.parent.is_not(None)
    )
    of_parents = sa.select(attempts.c.trial, attempts.c.end_step, attempts.c.usage).where(
        attempts.c.experiment == experiment,
        attempts.c.trial.in_(clones.with_only_columns(trials.c.parent)),
        attempts.c.outcome.is_not(None),
    )
    jobs: dict[int, list[tuple[int, Usage | None]]] = defaultdict(list)
    for trial, end_step, usage in execute(of_parents):
        jobs[trial].append((end_step, usage))
    inherited: dict[int, Usage] = {}
    for number, parent, step in execute(clones.order_by(trials.c.number)):
        earlier = (usage for end_step, usage in jobs[parent] if end_step <= step)
        inherited[number] = sum_usage(inherited.get(parent), *earlier)
    return inherited
