"""What users read. These queries run beside the writer and never wait for it."""

import re
import typing
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import sqlalchemy as sa

from rungway import wire
from rungway.search.ordering import ByMetric
from rungway.service.errors import NotFound
from rungway.service.store.database import Database
from rungway.service.store.tables import attempts, experiments, output, results, rows_of, trials
from rungway.storage import Storage, checkpoint_key

_Item = TypeVar("_Item")
_Row = sa.Row[*tuple[Any, ...]]
_EXPERIMENT_ID = "[0-9a-f]{1,32}"


def trial_id(experiment: str, number: int) -> str:
    return f"{experiment}-{number}"


class Views:
    def __init__(self, database: Database, storage: Storage) -> None:
        self._snapshot = database.snapshot
        self._storage = storage

    def experiments(
        self, limit: int, cursor: int | None = None, fingerprint: str | None = None
    ) -> wire.Page[wire.Experiment]:
        query = experiments.select().order_by(experiments.c.position.desc())
        if cursor is not None:
            query = query.where(experiments.c.position <= cursor)
        if fingerprint:
            query = query.where(experiments.c.fingerprint == fingerprint)
        with self._snapshot() as connection:
            rows = connection.execute(query.limit(limit + 1)).all()
            return _page(rows, limit, "position", lambda row: _describe(connection, row))

    def experiment(self, id: str) -> wire.Experiment:
        with self._snapshot() as connection:
            return _describe(connection, _experiment(connection, id))

    def trials(
        self, id: str, limit: int, cursor: int | None = None, state: str | None = None
    ) -> wire.Page[wire.TrialSummary]:
        query = trials.select().where(trials.c.experiment == id, trials.c.number >= (cursor or 0))
        if state:
            query = query.where(trials.c.state == state)
        with self._snapshot() as connection:
            metric = _experiment(connection, id).spec["metric"]
            rows = connection.execute(query.order_by(trials.c.number).limit(limit + 1)).all()
        return _page(rows, limit, "number", lambda row: _summarize(row, metric))

    def leaderboard(
        self,
        id: str,
        limit: int,
        cursor: int | None = None,
        by_best: bool = False,
        step: int | None = None,
    ) -> wire.Page[wire.Standing]:
        skipped = cursor or 0
        with self._snapshot() as connection:
            spec = _experiment(connection, id).spec
            query = _ranking(by_best, step).where(
                trials.c.experiment == id, trials.c.score.is_not(None)
            )
            rows = connection.execute(query.offset(skipped).limit(limit + 1)).all()
        sign = ByMetric(spec["metric"], spec["mode"]).sign
        items = [
            wire.Standing(
                rank=rank,
                trial_id=trial_id(id, row.number),
                number=row.number,
                state=row.state,
                params=row.params,
                step=row.step,
                value=sign * row.score + 0.0,
                metrics=row.metrics,
                checkpoint_step=row.checkpoint_step,
            )
            for rank, row in enumerate(rows[:limit], start=skipped + 1)
        ]
        return {"items": items, "next": str(skipped + limit) if len(rows) > limit else None}

    def trial(self, id: str) -> wire.TrialDetail:
        with self._snapshot() as connection:
            row = _trial(connection, id)
            metric = _experiment(connection, row.experiment).spec["metric"]
            shown = [attempts.c[name] for name in wire.Attempt.__annotations__]
            query = sa.select(*shown).where(*rows_of(attempts, row)).order_by(attempts.c.number)
            history = [dict(attempt) for attempt in connection.execute(query).mappings()]

        def locate(name: str | None) -> str | None:
            return name and self._storage.locate(checkpoint_key(row.experiment, name))

        return {
            **_summarize(row, metric),
            "metrics": row.metrics,
            "error": row.error,
            "checkpoint_step": row.checkpoint_step,
            "checkpoint_url": locate(row.checkpoint),
            "best_checkpoint_step": row.best_checkpoint_step,
            "best_checkpoint_url": locate(row.best_checkpoint),
            "attempts": typing.cast(list[wire.Attempt], history),
        }

    def checkpoint(self, id: str, best: bool = False) -> str:
        """The checkpoint's key in the storage."""
        with self._snapshot() as connection:
            row = _trial(connection, id)
        if name := (row.best_checkpoint if best else row.checkpoint):
            return checkpoint_key(row.experiment, name)
        cause = "the spec lacks `keep_best`" if best else "it has saved nothing"
        raise NotFound(
            f"trial {id} has no such checkpoint: {cause}, or checkpoint_bytes dropped it"
        )

    def metrics(
        self, id: str, limit: int, cursor: int | None = None
    ) -> wire.Page[wire.StepMetrics]:
        with self._snapshot() as connection:
            query = sa.select(results.c.step, results.c.metrics).where(
                *rows_of(results, _trial(connection, id)), results.c.step >= (cursor or 0)
            )
            rows = connection.execute(query.order_by(results.c.step).limit(limit + 1)).all()
        return _page(
            rows, limit, "step", lambda row: wire.StepMetrics(step=row.step, metrics=row.metrics)
        )

    def output(self, id: str) -> str:
        with self._snapshot() as connection:
            trial = _trial(connection, id)
            query = sa.select(output.c.text).where(*rows_of(output, trial)).order_by(output.c.upto)
            text = "".join(connection.execute(query).scalars())
        dropped = trial.output_size - len(text.encode())
        return f"[{dropped:,} bytes of earlier output were dropped]\n{text}" if dropped else text


def _page(
    rows: Sequence[_Row], limit: int, key: str, convert: Callable[[_Row], _Item]
) -> wire.Page[_Item]:
    following = str(getattr(rows[limit], key)) if len(rows) > limit else None
    return {"items": [convert(row) for row in rows[:limit]], "next": following}


def _experiment(connection: sa.Connection, id: str) -> _Row:
    query = experiments.select().where(experiments.c.id == id)
    if re.fullmatch(_EXPERIMENT_ID, id) and (row := connection.execute(query).first()):
        return row
    raise NotFound(f"there is no experiment {id!r}")


def _trial(connection: sa.Connection, id: str) -> _Row:
    if parts := re.fullmatch(f"({_EXPERIMENT_ID})-([0-9]{{1,9}})", id):
        query = trials.select().where(
            trials.c.experiment == parts[1], trials.c.number == int(parts[2])
        )
        if row := connection.execute(query).first():
            return row
    raise NotFound(f"there is no trial {id!r}")


def _describe(connection: sa.Connection, row: _Row) -> wire.Experiment:
    tally = connection.execute(
        sa.select(trials.c.state, sa.func.count(), sa.func.sum(trials.c.step))
        .where(trials.c.experiment == row.id)
        .group_by(trials.c.state)
    ).all()
    counts = dict.fromkeys(typing.get_args(wire.TrialState), 0)
    counts |= {state: count for state, count, _ in tally}
    warnings = list(row.warnings)
    if row.repeated_steps:
        warnings.append(
            f"{row.repeated_steps:,} steps were trained again by trials that had saved nothing; "
            "use trial.track or trial.checkpoint_dir, or `resumable: true` for a command"
        )
    return wire.Experiment(
        id=row.id,
        name=row.spec["name"],
        state=row.state,
        reason=row.reason,
        warnings=warnings,
        spec=row.spec,
        counts=counts,
        trials=sum(counts.values()),
        steps=sum(steps for _, _, steps in tally),
        seconds=row.seconds,
        created_at=row.created_at,
    )


def _summarize(row: _Row, metric: str) -> wire.TrialSummary:
    return wire.TrialSummary(
        id=trial_id(row.experiment, row.number),
        experiment_id=row.experiment,
        number=row.number,
        state=row.state,
        params=row.params,
        step=row.step,
        value=row.metrics.get(metric),
        origin=row.origin,
        parent=None if row.parent is None else trial_id(row.experiment, row.parent),
        reason=row.reason,
    )


def _ranking(by_best: bool, step: int | None) -> sa.Select[*tuple[Any, ...]]:
    common = (trials.c.number, trials.c.state, trials.c.params)
    if not by_best and step is None:
        own = (trials.c.step, trials.c.score, trials.c.metrics, trials.c.checkpoint_step)
        order = (trials.c.rank_step.desc(), trials.c.score, trials.c.number)
        return sa.select(*common, *own).order_by(*order)
    at: sa.ColumnElement[Any]
    saved: sa.ColumnElement[Any]
    if by_best:
        at, score = trials.c.best_step, trials.c.best_score
        saved = sa.func.coalesce(trials.c.best_checkpoint_step, trials.c.checkpoint_step)
    else:
        # A trial that completed early keeps its last value at every later step.
        ended_before = sa.and_(trials.c.step < step, trials.c.rank_step >= step)
        at, score = sa.case((ended_before, trials.c.step), else_=step), results.c.score
        saved = trials.c.checkpoint_step
    there = sa.and_(
        results.c.experiment == trials.c.experiment,
        results.c.trial == trials.c.number,
        results.c.step == at,
    )
    own_step = (results.c.step, results.c.score, results.c.metrics, saved.label("checkpoint_step"))
    query = sa.select(*common, *own_step).join_from(trials, results, there)
    return query.where(score.is_not(None)).order_by(score, trials.c.number)
