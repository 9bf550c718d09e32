"""The queries behind the leaderboard."""

from typing import Any

import sqlalchemy as sa

from rungway.service.store.tables import results, trials

Query = sa.Select[*tuple[Any, ...]]


def ranked_trials(experiment: str, by_best: bool = False, step: int | None = None) -> Query:
    """Select each trial that has a value to compare, best first."""
    if by_best:
        query = _with_result(trials.c.best_step, is_best=True).order_by(trials.c.best_score)
    elif step is not None:
        query = _with_result(_standing_at(sa.literal(step))).order_by(results.c.score)
    else:
        own = ("number", "state", "params", "step", "score", "metrics", "checkpoint_step")
        query = sa.select(*(trials.c[name] for name in own), trials.c.usage)
        query = query.order_by(trials.c.rank_step.desc(), trials.c.score)
    is_latest = not by_best and step is None
    query = query.add_columns((trials.c.rank_step if is_latest else sa.literal(0)).label("reached"))
    # An earlier result stands though its trial has since broken a constraint.
    among = _is_ranked(experiment) if is_latest else is_sound(experiment)
    return query.where(*among).order_by(trials.c.number)


def repeat_results(experiment: str, repeats: int, by_best: bool, step: int | None) -> sa.Subquery:
    """Select each repeat's result at the step where its configuration is compared."""
    # This is `budget.repeats.configuration_of` in SQL.
    configuration = trials.c.number // sa.literal_column(str(int(repeats)), sa.Integer)
    if by_best or step is not None:
        query = ranked_trials(experiment, by_best, step).order_by(None)
    else:
        slowest = (
            sa.select(configuration.label("number"), sa.func.min(trials.c.rank_step).label("step"))
            .where(trials.c.experiment == experiment)
            .group_by(configuration)
            .subquery()
        )
        reached = slowest.c.step
        joined = trials.join(slowest, slowest.c.number == configuration)
        query = _with_result(_standing_at(reached), joined).where(*_is_ranked(experiment))
        query = query.add_columns(reached.label("reached"))
    return query.add_columns(configuration.label("configuration")).subquery()


def ranked_configurations(members: sa.Subquery, repeats: int) -> Query:
    """Select the configurations whose repeats all have a result, ordered by their mean."""
    return (
        sa.select(members.c.configuration)
        .group_by(members.c.configuration)
        .having(sa.func.count() == repeats)
        .order_by(
            sa.func.min(members.c.reached).desc(),
            sa.func.sum(members.c.score / float(repeats)),
            members.c.configuration,
        )
    )


def is_sound(experiment: str) -> tuple[sa.ColumnElement[bool], ...]:
    """Return the conditions for the trials that neither failed nor diverged."""
    return trials.c.experiment == experiment, trials.c.state.not_in(["failed", "diverged"])


def _is_ranked(experiment: str) -> tuple[sa.ColumnElement[bool], ...]:
    return trials.c.experiment == experiment, trials.c.score.is_not(None)


def _standing_at(step: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
    """Return the step whose result counts at `step`: the last, for a trial that ended early."""
    ended_before = sa.and_(trials.c.step < step, trials.c.rank_step >= step)
    return sa.case((ended_before, trials.c.step), else_=step)


def _with_result(
    step: sa.ColumnElement[Any], source: sa.FromClause = trials, is_best: bool = False
) -> Query:
    saved: sa.ColumnElement[Any] = trials.c.checkpoint_step
    if is_best:
        saved = sa.func.coalesce(trials.c.best_checkpoint_step, saved)
    there = sa.and_(
        results.c.experiment == trials.c.experiment,
        results.c.trial == trials.c.number,
        results.c.step == step,
    )
    columns = (trials.c.number, trials.c.state, trials.c.params)
    at_step = (results.c.step, results.c.score, results.c.metrics, saved.label("checkpoint_step"))
    totals = (trials.c.usage, trials.c.metrics.label("latest"))
    query = sa.select(*columns, *at_step, *totals).select_from(source.join(results, there))
    return query.where((trials.c.best_score if is_best else results.c.score).is_not(None))
