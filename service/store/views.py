"""Answers users' queries. They run beside the writer, and never wait for it."""

import collections
import contextlib
import itertools
import json
import re
import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import sqlalchemy as sa

from rungway import wire
from rungway.common import size_limits
from rungway.common.storage import Storage, checkpoint_key
from rungway.common.usage import derived, sum_usage
from rungway.search.seeds import derive_seed
from rungway.service.errors import NotFound
from rungway.service.store.database import Snapshots
from rungway.service.store.histories import with_histories
from rungway.service.store.importance import importance_of
from rungway.service.store.leaderboard import LeaderboardQuery, Question, is_in_index_order
from rungway.service.store.league import league_of
from rungway.service.store.names import ids_named
from rungway.service.store.ranking import Query
from rungway.service.store.rows import versions_of
from rungway.service.store.tables import (
    EXPERIMENT_ID,
    attempts,
    donors,
    events,
    experiments,
    output,
    results,
    rows_of,
    trial_id,
    trials,
)
from rungway.service.store.versions import add_versions
from rungway.spec.experiment import load_spec

_Item = TypeVar("_Item")
_Row = sa.Row[*tuple[Any, ...]]

_STALLED_SHARE = 0.3
_STALLED_SECONDS = 5  # Less is only the first load of a short search.


class StoredCheckpoint(NamedTuple):
    experiment: str
    key: str
    size: int  # 0 if it is not known


class Views:
    def __init__(
        self,
        database: Snapshots,
        storage: Storage,
        blocked_reason: Callable[[str], str | None] = lambda experiment: None,
    ) -> None:
        """`blocked_reason` gives a reason for waiting that is not in the database."""
        self._blocked_reason = blocked_reason
        self.snapshot = database.snapshot
        self.storage = storage

    def experiments(
        self,
        limit: int,
        cursor: int | None = None,
        fingerprint: str | None = None,
        owner: str | None = None,
    ) -> wire.Page[wire.Experiment]:
        query = experiments.select().order_by(experiments.c.position.desc())
        if cursor is not None:
            query = query.where(experiments.c.position <= cursor)
        if fingerprint:
            query = query.where(experiments.c.fingerprint == fingerprint)
        if owner:
            query = query.where(experiments.c.owner == owner)
        with self.snapshot() as connection:
            rows = connection.execute(query.limit(limit + 1)).all()
            return _page(rows, limit, "position", lambda row: self._describe(connection, row))

    def experiment(self, id: str) -> wire.Experiment:
        with self.snapshot() as connection:
            return self._describe(connection, _experiment(connection, id))

    def spec(self, id: str) -> dict[str, Any]:
        with self.snapshot() as connection:
            return dict(_experiment(connection, id).spec)

    def size(self, id: str) -> int:
        """Return about how many rows a query of all trials reads. It is quick at any size."""
        if not re.fullmatch(EXPERIMENT_ID, id):
            return 0
        last = sa.select(sa.func.max(events.c.position)).where(events.c.experiment == id)
        with self.snapshot() as connection:
            return connection.execute(last).scalar() or 0

    def versions(self, id: str) -> list[wire.CodeVersion]:
        with self.snapshot() as connection:
            return versions_of(_experiment(connection, id))

    def ids_of(self, reference: str) -> list[str]:
        """Return the experiment with this id, or else those with this name, newest first."""
        with self.snapshot() as connection:
            with contextlib.suppress(NotFound):
                return [_experiment(connection, reference).id]
            return ids_named(connection.execute, reference)

    def tracked_by(self, tracker: str) -> list[str]:
        """List the experiments that are to be mirrored to a tracker, oldest first."""
        may_be = sa.cast(experiments.c.spec, sa.Text).contains('"trackers"')
        query = sa.select(experiments.c.id, experiments.c.spec).where(may_be)
        with self.snapshot() as connection:
            rows = connection.execute(query.order_by(experiments.c.position))
            return [id for id, spec in rows if tracker in spec.get("trackers", ())]

    def lately_active(self, newest: int) -> list[str]:
        ids = sa.select(experiments.c.id).order_by(experiments.c.position.desc())
        with self.snapshot() as connection:
            running = connection.execute(ids.where(experiments.c.state == "running").limit(100))
            return [*running.scalars(), *connection.execute(ids.limit(newest)).scalars()]

    def _describe(self, connection: sa.Connection, row: _Row) -> wire.Experiment:
        described = _describe(connection, row)
        if row.state == "running":
            described["reason"] = self._blocked_reason(row.id) or row.reason
        return described

    def states(self) -> dict[str, int]:
        """Count the experiments in each state."""
        query = sa.select(experiments.c.state, sa.func.count()).group_by(experiments.c.state)
        with self.snapshot() as connection:
            found = dict(connection.execute(query).all())
        return dict.fromkeys(typing.get_args(wire.ExperimentState), 0) | found

    def events(self, id: str, start: int, limit: int) -> tuple[dict[str, Any], Sequence[_Row]]:
        """Read the experiment's state and its events from a position on, as of one moment."""
        query = events.select().where(events.c.experiment == id, events.c.position >= start)
        with self.snapshot() as connection:
            row = _experiment(connection, id)
            found = connection.execute(query.order_by(events.c.position).limit(limit)).all()
        reason = (row.state == "running" and self._blocked_reason(id)) or row.reason
        return {"state": row.state, "reason": reason}, found

    def trials(
        self, id: str, limit: int, cursor: int | None = None, state: str | None = None
    ) -> wire.Page[wire.TrialSummary]:
        query = trials.select().where(trials.c.experiment == id, trials.c.number >= (cursor or 0))
        if state:
            query = query.where(trials.c.state == state)
        with self.snapshot() as connection:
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
    ) -> wire.Leaderboard:
        """Read a page of the leaderboard, without what `answer` says about its winner."""
        with self.snapshot() as connection:
            spec, question = _experiment(connection, id).spec, Question(by_best, step)
            return LeaderboardQuery(connection.execute, id, spec, question).page(cursor or 0, limit)

    def is_plain(self, id: str, question: Question) -> bool:
        """Return whether an index has the leaderboard in order already."""
        return not any(vars(question).values()) and is_in_index_order(self.spec(id))

    def answer(
        self, id: str, question: Question, limit: int, cursor: int | None = None
    ) -> wire.Leaderboard:
        with self.snapshot() as connection:
            row = _experiment(connection, id)
            query = LeaderboardQuery(connection.execute, id, row.spec, question)
            page = query.page(cursor or 0, limit)
            if not cursor:
                query.add_uncertainty(page)
            if len(versions_of(row)) > 1:
                add_versions(connection.execute, id, page)
            return page

    def importance(self, id: str, step: int | None = None) -> wire.Importance:
        with self.snapshot() as connection:
            return importance_of(connection, id, load_spec(_experiment(connection, id).spec), step)

    def league(self, id: str) -> wire.League:
        with self.snapshot() as connection:
            return league_of(connection, id, _experiment(connection, id).spec)

    def spending(self) -> list[wire.Spending]:
        """Add up each owner's usage, the most expensive first."""
        with self.snapshot() as connection:
            query = sa.select(experiments.c.id, experiments.c.owner, experiments.c.usage)
            rows, ongoing = connection.execute(query).all(), _ongoing(connection)
        owned: dict[str, list[wire.Usage]] = collections.defaultdict(list)
        for row in rows:
            owned[row.owner].append(sum_usage(row.usage, *ongoing[row.id]))
        totals = [
            wire.Spending(owner=owner, experiments=len(each), usage=sum_usage(*each))
            for owner, each in sorted(owned.items())
        ]
        return sorted(totals, key=lambda total: -total["usage"].get("cost", 0))

    def trial(self, id: str) -> wire.TrialDetail:
        with self.snapshot() as connection:
            row = _trial(connection, id)
            spec = _experiment(connection, row.experiment).spec
            tried = _by_trial(connection, attempts, wire.Attempt, "number", [row])
            (seed,) = _seeds(connection, spec, [row]).values()
        return self._detail(row, spec["metric"], tried[row.number], seed)

    def records(
        self, id: str, limit: int, cursor: int | None = None, history: bool = False
    ) -> wire.Page[wire.Record]:
        page = self.details(id, limit, cursor, history)
        if history:
            text = b"".join(with_histories(self.snapshot, page))
            return cast(wire.Page[wire.Record], json.loads(text))
        items = [cast(wire.Record, {**detail, "history": []}) for detail in page["items"]]
        return {"items": items, "next": page["next"]}

    def details(
        self, id: str, limit: int, cursor: int | None, is_for_histories: bool
    ) -> wire.Page[wire.TrialDetail]:
        query = trials.select().where(trials.c.experiment == id, trials.c.number >= (cursor or 0))
        with self.snapshot() as connection:
            spec = _experiment(connection, id).spec
            rows = connection.execute(query.order_by(trials.c.number).limit(limit + 1)).all()
            if is_for_histories:  # Long curves make a shorter page.
                totals = itertools.accumulate(row.step - row.start_step for row in rows[:limit])
                limit = max(sum(total <= size_limits.PAGE_STEPS for total in totals), 1)
            page = rows[:limit]
            seeds = _seeds(connection, spec, page)
            tried = _by_trial(connection, attempts, wire.Attempt, "number", page)

        def detail(row: _Row) -> wire.TrialDetail:
            return self._detail(row, spec["metric"], tried[row.number], seeds[row.number])

        return _page(rows, limit, "number", detail)

    def _detail(
        self, row: _Row, metric: str, tried: list[wire.Attempt], seed: int
    ) -> wire.TrialDetail:
        def locate(name: str | None) -> str | None:
            return name and self.storage.locate(checkpoint_key(row.experiment, name))

        detail: dict[str, Any] = {
            **_summarize(row, metric),
            "seed": seed,
            "metrics": row.metrics,
            "notes": row.notes or {},
            "error": row.error,
            "data_wait": _share(row.data_seconds, row.seconds),
            "checkpoint_step": row.checkpoint_step,
            "checkpoint_url": locate(row.checkpoint),
            "checkpoint_bytes": row.checkpoint_size,
            "best_checkpoint_bytes": row.best_checkpoint_size,
            "best_checkpoint_step": row.best_checkpoint_step,
            "best_checkpoint_url": locate(row.best_checkpoint),
            "attempts": tried,
            "usage": sum_usage(*(attempt["usage"] for attempt in tried)),
        }
        if row.space is not None:
            detail["space"] = row.space
        return cast(wire.TrialDetail, detail)

    def winning_checkpoints(self, id: str) -> dict[str, list[str]]:
        """Return an ended experiment's winning checkpoints by trial id, by last and best value."""
        found = collections.defaultdict(list)
        with self.snapshot() as connection:
            row = _experiment(connection, id)
            for by_best in (False, True) if row.state in wire.ENDED else ():
                board = LeaderboardQuery(connection.execute, id, row.spec, Question(by_best))
                for first in board.page(0, 1)["items"]:
                    trial = _trial(connection, first["trial_id"])
                    if name := (trial.best_checkpoint if by_best else trial.checkpoint):
                        found[first["trial_id"]].append(name)
        return found

    def lineage(self, id: str, limit: int, cursor: int | None = None) -> wire.Page[wire.Ancestor]:
        with self.snapshot() as connection:
            trial = _trial(connection, id)
            metric = _experiment(connection, trial.experiment).spec["metric"]
            query = _ancestry(trial).where(trials.c.number >= (cursor or 0))
            rows = connection.execute(query.limit(limit + 1)).all()
        return _page(
            rows,
            limit,
            "number",
            lambda row: wire.Ancestor(
                trial_id=trial_id(trial.experiment, row.number),
                number=row.number,
                origin=row.origin,
                params=row.params,
                start_step=row.start_step,
                end_step=row.end_step,
                value=(row.metrics or {}).get(metric),
            ),
        )

    def checkpoint(self, id: str, best: bool = False, step: int | None = None) -> StoredCheckpoint:
        with self.snapshot() as connection:
            row = _trial(connection, id)
            query = sa.select(donors.c.step, donors.c.checkpoint).where(*rows_of(donors, row))
            kept = dict(connection.execute(query).all()) if step or best else {}
            if best and derived(_experiment(connection, row.experiment).spec):
                step = row.best_step  # A league keeps snapshots, in place of `keep_best`.
        if step:
            kept |= {row.checkpoint_step: row.checkpoint} if row.checkpoint else {}
            kept |= {row.best_checkpoint_step: row.best_checkpoint} if row.best_checkpoint else {}
            if step not in kept:
                steps = ", ".join(map(str, sorted(kept))) or "none"
                raise NotFound(f"trial {id} has no checkpoint of step {step}; it has {steps}")
            return _stored(row, kept[step])
        if name := (row.best_checkpoint if best else row.checkpoint):
            return _stored(row, name)
        cause = "the spec lacks `keep_best`" if best else "it has saved nothing"
        raise NotFound(
            f"trial {id} has no such checkpoint: {cause}, or checkpoint_bytes dropped it"
        )

    def metrics(
        self, id: str, limit: int, cursor: int | None = None
    ) -> wire.Page[wire.StepMetrics]:
        with self.snapshot() as connection:
            query = sa.select(results.c.step, results.c.metrics).where(
                *rows_of(results, _trial(connection, id)), results.c.step >= (cursor or 0)
            )
            rows = connection.execute(query.order_by(results.c.step).limit(limit + 1)).all()
        return _page(
            rows, limit, "step", lambda row: wire.StepMetrics(step=row.step, metrics=row.metrics)
        )

    def output(self, id: str) -> str:
        with self.snapshot() as connection:
            trial = _trial(connection, id)
            query = sa.select(output.c.text).where(*rows_of(output, trial)).order_by(output.c.upto)
            text = "".join(connection.execute(query).scalars())
        dropped = trial.output_size - len(text.encode())
        return f"[{dropped:,} bytes of earlier output were dropped]\n{text}" if dropped else text


def _stored(trial: _Row, name: str) -> StoredCheckpoint:
    sizes = {trial.checkpoint: trial.checkpoint_size}
    sizes[trial.best_checkpoint] = trial.best_checkpoint_size
    return StoredCheckpoint(
        trial.experiment, checkpoint_key(trial.experiment, name), sizes.get(name, 0)
    )


def _page(
    rows: Sequence[_Row], limit: int, key: str, convert: Callable[[_Row], _Item]
) -> wire.Page[_Item]:
    following = str(getattr(rows[limit], key)) if len(rows) > limit else None
    return {"items": [convert(row) for row in rows[:limit]], "next": following}


def _by_trial(
    connection: sa.Connection,
    table: sa.Table,
    shape: type[_Item],
    order: str,
    owners: Sequence[_Row],
) -> dict[int, list[_Item]]:
    """Read the rows of consecutive trials, with the columns that `shape` names."""
    found: dict[int, list[Any]] = collections.defaultdict(list)
    if owners:
        names = list(shape.__annotations__)
        query = sa.select(table.c.trial, *(table.c[name] for name in names)).where(
            table.c.experiment == owners[0].experiment,
            table.c.trial.between(owners[0].number, owners[-1].number),
        )
        for trial, *values in connection.execute(query.order_by(table.c.trial, table.c[order])):
            found[trial].append(dict(zip(names, values, strict=True)))
    return found


def _seeds(connection: sa.Connection, spec: dict[str, Any], rows: Sequence[_Row]) -> dict[int, int]:
    """Return each trial's seed by its number. A clone has that of its first ancestor."""
    ancestors: dict[int, int] = {}
    if any(row.parent is not None for row in rows):
        query = sa.select(trials.c.number, trials.c.parent).where(
            trials.c.experiment == rows[0].experiment,
            trials.c.number <= rows[-1].number,
            trials.c.parent.is_not(None),
        )
        for number, parent in connection.execute(query.order_by(trials.c.number)):
            ancestors[number] = ancestors.get(parent, parent)
    return {
        row.number: derive_seed(spec["seed"], "trial", ancestors.get(row.number, row.number))
        for row in rows
    }


def _experiment(connection: sa.Connection, id: str) -> _Row:
    query = experiments.select().where(experiments.c.id == id)
    if re.fullmatch(EXPERIMENT_ID, id) and (row := connection.execute(query).first()):
        return row
    raise NotFound(f"there is no experiment {id!r}")


def _trial(connection: sa.Connection, id: str) -> _Row:
    if parts := re.fullmatch(f"({EXPERIMENT_ID})-([0-9]{{1,9}})", id):
        query = trials.select().where(
            trials.c.experiment == parts[1], trials.c.number == int(parts[2])
        )
        if row := connection.execute(query).first():
            return row
    raise NotFound(f"there is no trial {id!r}")


def _ancestry(trial: _Row) -> Query:
    """Select the trial and its ancestors, oldest first, each up to the step it was cloned at."""
    same = trials.c.experiment == trial.experiment
    links = (trials.c.number, trials.c.parent, trials.c.start_step)
    line = sa.select(*links, trials.c.step.label("end_step"))
    chain = line.where(same, trials.c.number == trial.number).cte(recursive=True)
    chain = chain.union_all(
        sa.select(*links, chain.c.start_step).where(same, trials.c.number == chain.c.parent)
    )
    at_the_end = sa.and_(
        results.c.experiment == trial.experiment,
        results.c.trial == chain.c.number,
        results.c.step == chain.c.end_step,
    )
    return (
        sa.select(chain, trials.c.origin, trials.c.params, results.c.metrics)
        .join_from(chain, trials, sa.and_(same, trials.c.number == chain.c.number))
        .outerjoin(results, at_the_end)
        .order_by(chain.c.number)
    )


def _describe(connection: sa.Connection, row: _Row) -> wire.Experiment:
    by_state = connection.execute(
        sa.select(trials.c.state, sa.func.count(), sa.func.sum(trials.c.step - trials.c.start_step))
        .where(trials.c.experiment == row.id)
        .group_by(trials.c.state)
    ).all()
    counts = dict.fromkeys(typing.get_args(wire.TrialState), 0)
    counts |= {state: count for state, count, _ in by_state}
    warnings = list(row.warnings)
    if row.repeated_steps:
        warnings.append(
            f"{row.repeated_steps:,} steps were trained again by trials that had saved nothing to "
            "go on from; use trial.track or trial.checkpoint_dir, or "
            "`resumable: true` for a command"
        )
    data_wait = _share(row.data_seconds, row.job_seconds)
    if data_wait and data_wait >= _STALLED_SHARE and row.data_seconds >= _STALLED_SECONDS:
        warnings.append(
            f"trials wait for data {data_wait:.0%} of their time; let it be cached (tensors, or a "
            "data set with `cacheable = True`), or raise a recipe's parameter loader_workers"
        )
    described = wire.Experiment(
        id=row.id,
        name=row.spec["name"],
        state=row.state,
        reason=row.reason,
        warnings=warnings,
        spec=row.spec,
        counts=counts,
        trials=sum(counts.values()),
        steps=sum(steps for _, _, steps in by_state),
        seconds=row.seconds,
        created_at=row.created_at,
        owner=row.owner,
        tags=row.tags or [],
        note=row.note,
        versions=versions_of(row),
        packing=row.packing,
        data_wait=data_wait,
        usage=sum_usage(row.usage, *_ongoing(connection, attempts.c.experiment == row.id)[row.id]),
    )
    if row.early_rungs:
        described["early_rungs"] = row.early_rungs
    return described


def _ongoing(
    connection: sa.Connection, *conditions: sa.ColumnElement[bool]
) -> dict[str, list[wire.Usage | None]]:
    """Add up what the open attempts of each experiment have used so far."""
    query = sa.select(attempts.c.experiment, attempts.c.usage)
    found = collections.defaultdict(list)
    for id, usage in connection.execute(query.where(attempts.c.outcome.is_(None), *conditions)):
        found[id].append(usage)
    return found


def _share(part: float | None, whole: float) -> float | None:
    return part / whole if part is not None and whole else None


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
        start_step=row.start_step,
        reason=row.reason,
    )
