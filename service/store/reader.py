"""The reads that the engine's decisions rest on."""

import dataclasses
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import sqlalchemy as sa

from rungway.search.budget.repeats import configuration_of
from rungway.search.events import (
    CodeChanged,
    Declared,
    Extended,
    Opened,
    Played,
    Promoted,
    Recalled,
    Result,
    Retried,
    Stopped,
    StoredEvent,
    Suggested,
    Terminated,
)
from rungway.service.store.leaderboard import LeaderboardQuery, Question
from rungway.service.store.names import ids_named
from rungway.service.store.rows import (
    AttemptRow,
    DonorRow,
    ExperimentRow,
    TokenRow,
    TrialRow,
    WorkerRow,
    versions_of,
)
from rungway.service.store.tables import (
    EXPERIMENT_ID,
    attempts,
    deleted,
    donors,
    events,
    experiments,
    output,
    results,
    rows_of,
    tokens,
    trials,
    workers,
)
from rungway.wire import Metrics

Row = ExperimentRow | TrialRow | AttemptRow | DonorRow | WorkerRow | TokenRow

# These names and the events' fields are a stored format.
EVENT_KINDS: dict[str, type[StoredEvent]] = {
    "opened": Opened,
    "promoted": Promoted,
    "stopped": Stopped,
    "result": Result,
    "recalled": Recalled,
    "played": Played,
    "terminated": Terminated,
    "retried": Retried,
    "extended": Extended,
    "code_changed": CodeChanged,
    "declared": Declared,
    "suggested": Suggested,
}
_SELECTS = {
    kind: sa.select(*(table.c[field.name] for field in dataclasses.fields(kind)))
    for kind, table in (
        (ExperimentRow, experiments),
        (TrialRow, trials),
        (AttemptRow, attempts),
        (DonorRow, donors),
        (WorkerRow, workers),
        (TokenRow, tokens),
    )
}
_ONE_TRIAL = _SELECTS[TrialRow].where(
    trials.c.experiment == sa.bindparam("id"), trials.c.number == sa.bindparam("number")
)
_EVENTS_AT_ONCE = 500


class StoreReader:
    """Reads on one connection: the writer's, or a snapshot for what would keep the writer long."""

    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection

    def _execute(
        self, statement: sa.Executable, parameters: Mapping[str, Any] | None = None
    ) -> sa.CursorResult[*tuple[Any, ...]]:
        return self._connection.execute(statement, parameters)

    def event_count(self, experiment: str) -> int:
        query = sa.select(sa.func.max(events.c.position)).where(events.c.experiment == experiment)
        last = self._execute(query).scalar()
        return 0 if last is None else int(last) + 1

    def events(self, experiment: str, start: int = 0) -> Iterator[StoredEvent]:
        own = sa.select(events.c.kind, events.c.data).where(events.c.experiment == experiment)
        query = own.order_by(events.c.position).limit(_EVENTS_AT_ONCE)
        while rows := self._execute(query.where(events.c.position >= start)).all():
            yield from (EVENT_KINDS[kind](**data) for kind, data in rows)
            start += len(rows)

    def half_deleted(self) -> list[str]:
        """List the experiments whose deletion has begun, and that still have rows."""
        query = sa.select(deleted.c.id).join(experiments, experiments.c.id == deleted.c.id)
        return list(self._execute(query).scalars())

    def _find(self, kind: type[Row], *conditions: sa.ColumnElement[bool]) -> list[Any]:
        return [kind(*row) for row in self._execute(_SELECTS[kind].where(*conditions))]

    def experiment(self, id: str) -> ExperimentRow | None:
        if not re.fullmatch(EXPERIMENT_ID, id):
            return None
        return next(iter(self._find(ExperimentRow, experiments.c.id == id)), None)

    def experiment_named(self, name: str) -> ExperimentRow | None:
        """Return the newest experiment with this name."""
        return next((self.experiment(id) for id in ids_named(self._execute, name)), None)

    def unannounced_experiments(self) -> list[ExperimentRow]:
        return self._find(ExperimentRow, experiments.c.is_unannounced)

    def code_in_use(self) -> set[str]:
        """Return the archives that any version of any experiment names."""
        rows = self._execute(
            sa.select(*(experiments.c[n] for n in ("spec", "versions", "created_at")))
        )
        return {each["code"] for row in rows for each in versions_of(row) if each["code"]}

    def experiment_with_key(self, key: str) -> ExperimentRow | None:
        return next(iter(self._find(ExperimentRow, experiments.c.idempotency_key == key)), None)

    def experiment_ids(self) -> list[str]:
        """List all experiments, and the deleted ones whose files may still exist."""
        query = sa.union_all(sa.select(experiments.c.id), sa.select(deleted.c.id))
        return list(self._execute(query).scalars())

    def running_experiments(self) -> list[str]:
        running = sa.select(experiments.c.id).where(experiments.c.state == "running")
        return list(self._execute(running.order_by(experiments.c.position)).scalars())

    def trial(self, experiment: str, number: int) -> TrialRow:
        return TrialRow(*self._execute(_ONE_TRIAL, {"id": experiment, "number": number}).one())

    def trials(self, experiment: str, **wanted: str) -> list[TrialRow]:
        """List an experiment's trials, or those whose columns have the `wanted` values."""
        conditions = (trials.c[name] == value for name, value in wanted.items())
        found = self._find(TrialRow, trials.c.experiment == experiment, *conditions)
        return sorted(found, key=lambda trial: trial.number)

    def fully_trained(self, experiment: str, length: int) -> dict[int, bool]:
        """Say of each trial that has completed `length` steps whether it can go on from there."""
        is_saved = sa.and_(trials.c.is_resumable, trials.c.checkpoint_step == length)
        query = sa.select(trials.c.number, is_saved).where(
            trials.c.experiment == experiment,
            trials.c.state == "completed",
            trials.c.step >= length,
        )
        return {n: bool(saved) for n, saved in self._execute(query.order_by(trials.c.number))}

    def totals(self, experiment: str) -> tuple[int, int]:
        """Count an experiment's trials, and the steps that they have trained."""
        steps = sa.func.coalesce(sa.func.sum(trials.c.step - trials.c.start_step), 0)
        query = sa.select(sa.func.count(), steps).where(trials.c.experiment == experiment)
        count, trained = self._execute(query).one()
        return count, int(trained)

    def open_attempts(self, experiment: str) -> list[AttemptRow]:
        return self._find(
            AttemptRow, attempts.c.experiment == experiment, attempts.c.outcome.is_(None)
        )

    def last_attempt(self, trial: TrialRow, worker: str) -> AttemptRow | None:
        """Return this worker's latest attempt at a trial."""
        found = self._find(AttemptRow, *rows_of(attempts, trial), attempts.c.worker == worker)
        return max(found, key=lambda attempt: attempt.number, default=None)

    def has_resumed(self, trial: TrialRow, version: int) -> bool:
        """Return whether this version of the code has been given the trial's checkpoint."""
        query = sa.select(attempts.c.number).where(
            *rows_of(attempts, trial), attempts.c.version == version, attempts.c.start_step > 0
        )
        return self._execute(query.limit(1)).first() is not None

    def version_at(self, experiment: str, trial: int, step: int) -> int:
        """Return the version of the code that last trained a trial's step."""
        query = sa.select(sa.func.max(attempts.c.version)).where(
            attempts.c.experiment == experiment,
            attempts.c.trial == trial,
            attempts.c.start_step < step,
            attempts.c.end_step >= step,
        )
        return self._execute(query).scalar() or 1

    def donors(self, experiment: str) -> list[DonorRow]:
        return self._find(DonorRow, donors.c.experiment == experiment)

    def workers(self, experiment: str | None = None) -> list[WorkerRow]:
        return self._find(WorkerRow, *([workers.c.experiment == experiment] if experiment else []))

    def tokens(self) -> list[TokenRow]:
        return self._find(TokenRow)

    def result(self, experiment: str, trial: int, step: int) -> Metrics:
        there = results.c.experiment == experiment, results.c.trial == trial, results.c.step == step
        return self._execute(sa.select(results.c.metrics).where(*there)).scalar() or {}

    def trials_among(self, experiment: str, numbers: Collection[int]) -> list[TrialRow]:
        among = trials.c.number.in_(list(numbers))
        return self._find(TrialRow, trials.c.experiment == experiment, among)

    def results_at(
        self, experiment: str, steps: Mapping[int, Collection[int]]
    ) -> dict[tuple[int, int], Metrics]:
        """Read some trials' results, at least at the steps that are given for each."""
        wanted = {step for own in steps.values() for step in own}
        query = sa.select(results.c.trial, results.c.step, results.c.metrics).where(
            results.c.experiment == experiment,
            results.c.trial.in_(list(steps)),
            (results.c.step + 0).in_(wanted),  # Else SQLite would look up every pair.
        )
        return {(trial, step): metrics for trial, step, metrics in self._execute(query)}

    def best_results(
        self, experiment: str, numbers: Collection[int]
    ) -> dict[int, tuple[int, float]]:
        """Return the best step and score of those of the trials that have one."""
        query = sa.select(results.c.trial, results.c.step, results.c.score).where(
            results.c.experiment == experiment,
            results.c.trial.in_(list(numbers)),
            results.c.score.is_not(None),
        )
        worst_first = query.order_by(results.c.score.desc(), results.c.step.desc())
        return {trial: (step, score) for trial, step, score in self._execute(worst_first)}

    def best_result(self, trial: TrialRow) -> tuple[int | None, float | None]:
        query = sa.select(results.c.step, results.c.score).where(
            *rows_of(results, trial), results.c.score.is_not(None)
        )
        row = self._execute(query.order_by(results.c.score, results.c.step).limit(1)).first()
        return (row.step, row.score) if row else (None, None)

    def last_output(self, trial: TrialRow, size: int) -> str:
        """Read at least `size` bytes from the end of a trial's stored output."""
        query = sa.select(output.c.text).where(
            *rows_of(output, trial), output.c.upto > trial.output_size - size
        )
        return "".join(self._execute(query.order_by(output.c.upto)).scalars())

    def checkpoint_names(self, experiment: str, among: Collection[str] | None = None) -> set[str]:
        """Return the checkpoints that a trial, a future clone or a league needs."""
        queries = [
            sa.select(column).where(
                column.table.c.experiment == experiment,
                column.is_not(None) if among is None else column.in_(among),
            )
            for column in (trials.c.checkpoint, trials.c.best_checkpoint, donors.c.checkpoint)
        ]
        return set(self._execute(sa.union_all(*queries)).scalars())

    def checkpoint_bytes(self, experiment: str) -> int:
        apart = trials.c.best_checkpoint.is_distinct_from(trials.c.checkpoint)
        size = trials.c.checkpoint_size + sa.case((apart, trials.c.best_checkpoint_size), else_=0)
        query = sa.select(sa.func.sum(size)).where(trials.c.experiment == experiment)
        return int(self._execute(query).scalar() or 0)

    def leaderboard(self, row: ExperimentRow, by_best: bool = False) -> LeaderboardQuery:
        return LeaderboardQuery(self._execute, row.id, row.spec, Question(by_best))

    def spare_checkpoint_holders(self, row: ExperimentRow) -> list[TrialRow]:
        """List the idle trials whose checkpoints may be deleted: ended ones, then the worst.

        The leaders of the leaderboards are left out.
        """
        experiment, repeats = row.id, row.spec.get("repeats", 1)
        boards = (self.leaderboard(row, by_best) for by_best in (False, True))
        leaders = {
            configuration_of(each["number"], repeats)
            for board in boards
            for each in board.leaders()
        }
        own = (trials.c.experiment == experiment, trials.c.state.not_in(["pending", "running"]))
        holders: list[TrialRow] = self._find(TrialRow, *own, trials.c.checkpoint.is_not(None))
        # A configuration may yet lead while one of its repeats trains.
        numbers = [trial.number for trial in holders]
        if repeats > 1:
            numbers = list(self._execute(sa.select(trials.c.number).where(*own)).scalars())
        counts = Counter(configuration_of(number, repeats) for number in numbers)
        settled = {group for group, count in counts.items() if count == repeats} - leaders
        spare = [trial for trial in holders if configuration_of(trial.number, repeats) in settled]
        return sorted(
            spare,
            key=lambda t: (t.state == "paused", t.score is not None, t.rank_step, -(t.score or 0)),
        )

    def last_failed_trial(self, experiment: str) -> TrialRow | None:
        query = sa.select(sa.func.max(trials.c.number)).where(
            trials.c.experiment == experiment, trials.c.state.in_(["failed", "diverged"])
        )
        number = self._execute(query).scalar()
        return None if number is None else self.trial(experiment, number)
