"""Makes every write to the database, and the reads that the engine's decisions rest on."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa

from rungway.common import size_limits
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
from rungway.service.errors import Unavailable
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
from rungway.service.store.statements import RowStatements, WriteBuffer, insert, update
from rungway.service.store.tables import (
    EXPERIMENT_ID,
    attempts,
    deleted,
    deployment,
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
from rungway.wire import Metrics, TrialState

Row = ExperimentRow | TrialRow | AttemptRow | DonorRow | WorkerRow | TokenRow

# These names and the events' fields are a stored format.
_EVENT_KINDS: dict[str, type[StoredEvent]] = {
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
_EVENT_NAMES = {kind: name for name, kind in _EVENT_KINDS.items()}


def _history(experiment: str) -> sa.Select[str, Any]:
    query = sa.select(events.c.kind, events.c.data).where(events.c.experiment == experiment)
    return query.order_by(events.c.position)


def read_events(connection: sa.Connection, experiment: str) -> Iterator[StoredEvent]:
    """Read an experiment's events on a reader's connection."""
    for kind, data in connection.execute(_history(experiment)):
        yield _EVENT_KINDS[kind](**data)


class StoreWriter:
    """The one writer. Use it from one thread at a time, and only inside `transaction`."""

    def __init__(self, connection: sa.Connection) -> None:
        self.outage: str | None = None
        """Why nothing can be written. Until `probe` succeeds, nothing is tried."""
        self._connection = connection
        self._buffer = buffer = WriteBuffer(connection)
        self._rows = {
            kind: RowStatements(buffer, table, kind, keys, fixed)
            for kind, table, keys, fixed in (
                (ExperimentRow, experiments, ["id"], ["idempotency_key"]),
                (TrialRow, trials, ["experiment", "number"], ["params", "space"]),
                (AttemptRow, attempts, ["experiment", "trial", "number"], []),
                (DonorRow, donors, ["experiment", "trial", "step"], []),
                (WorkerRow, workers, ["id"], ["experiment", "token_hash", "setting"]),
                (TokenRow, tokens, ["name"], []),
            )
        }
        self._stop_trial = update(buffer, trials, ["experiment", "number"], ["state", "reason"])
        self._set_params = update(buffer, trials, ["experiment", "number"], ["params", "space"])
        self._insert_results = insert(buffer, results)
        self._insert_events = insert(buffer, events)
        self._insert_output = insert(buffer, output)

    @contextmanager
    def transaction(self, is_probe: bool = False) -> Iterator[None]:
        if self.outage and not is_probe:
            raise Unavailable(self.outage)
        try:
            with self._connection.begin():
                self._buffer.discard()
                yield
                self._buffer.flush()
        except Unavailable as error:
            self.outage = str(error)
            raise
        except sa.exc.DBAPIError as error:
            if not (error.connection_invalidated or isinstance(error, sa.exc.OperationalError)):
                raise
            self.outage = f"the database is not available: {str(error.orig).splitlines()[0]}"
            raise Unavailable(self.outage) from None

    def _execute(
        self, statement: sa.Executable, parameters: Mapping[str, Any] | None = None
    ) -> sa.CursorResult[*tuple[Any, ...]]:
        self._buffer.flush()
        return self._connection.execute(statement, parameters)

    def allow_long_pause(self) -> None:
        """Keep the database lock though this transaction computes for minutes, as a replay may."""
        if self._connection.dialect.name == "postgresql":
            self._execute(sa.text("SET LOCAL idle_in_transaction_session_timeout = '10min'"))

    def probe(self) -> None:
        """Keep the database lock, and notice an outage or its end, in a transaction of its own."""
        write = deployment.update().values(probes=deployment.c.probes + 1)
        with self.transaction(is_probe=True):
            self._execute(write if self.outage else sa.select(deployment.c.id))
        self.outage = None

    def add(self, row: Row) -> None:
        self._rows[type(row)].insert(vars(row))

    def save(self, row: Row) -> None:
        self._rows[type(row)].update(vars(row))

    def save_params(self, trial: TrialRow) -> None:
        """Store a trial's parameters and their ranges, which `save` leaves as they are."""
        self._set_params(vars(trial))

    def remove(self, row: Row) -> None:
        self._rows[type(row)].delete(vars(row))

    def _find(self, kind: type[Row], *conditions: sa.ColumnElement[bool]) -> list[Any]:
        return [kind(*row) for row in self._execute(self._rows[kind].select.where(*conditions))]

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

    def delete_experiment(self, row: ExperimentRow) -> None:
        self.remove(row)
        self._execute(deleted.insert().values(id=row.id))

    def experiment_ids(self) -> list[str]:
        """List all experiments, and the deleted ones whose files may still exist."""
        query = sa.union_all(sa.select(experiments.c.id), sa.select(deleted.c.id))
        return list(self._execute(query).scalars())

    def forget(self, id: str) -> None:
        """Note that a deleted experiment's files are gone."""
        self._execute(deleted.delete().where(deleted.c.id == id))

    def running_experiments(self) -> list[str]:
        running = sa.select(experiments.c.id).where(experiments.c.state == "running")
        return list(self._execute(running.order_by(experiments.c.position)).scalars())

    def trial(self, experiment: str, number: int) -> TrialRow:
        key = {"_experiment": experiment, "_number": number}
        return TrialRow(*self._execute(self._rows[TrialRow].select_one, key).one())

    def trials(self, experiment: str, **wanted: str) -> list[TrialRow]:
        """List an experiment's trials, or those whose columns have the `wanted` values."""
        conditions = (trials.c[name] == value for name, value in wanted.items())
        found = self._find(TrialRow, trials.c.experiment == experiment, *conditions)
        return sorted(found, key=lambda trial: trial.number)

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

    def add_events(
        self, experiment: str, first_position: int, added: Sequence[StoredEvent]
    ) -> None:
        rows = [
            {
                "experiment": experiment,
                "position": position,
                "kind": _EVENT_NAMES[type(event)],
                "data": {name: getattr(event, name) for name in event.__slots__},
            }
            for position, event in enumerate(added, start=first_position)
        ]
        self._insert_events(*rows)

    def events(self, experiment: str) -> Iterator[StoredEvent]:
        return (_EVENT_KINDS[kind](**data) for kind, data in self._execute(_history(experiment)))

    def add_results(
        self, trial: TrialRow, added: Sequence[tuple[int, Metrics, float | None]]
    ) -> None:
        owner = {"experiment": trial.experiment, "trial": trial.number}
        rows = [
            owner | {"step": step, "metrics": metrics, "score": score}
            for step, metrics, score in added
        ]
        self._insert_results(*rows)

    def take_result(self, trial: TrialRow, step: int) -> Metrics:
        """Remove one step's result, in order to store it again with more in it."""
        removal = results.delete().where(*rows_of(results, trial), results.c.step == step)
        return self._execute(removal.returning(results.c.metrics)).scalar() or {}

    def drop_results_after(self, trial: TrialRow, step: int) -> Metrics:
        """Delete a trial's later results, and return the latest value of each remaining metric."""
        self._execute(results.delete().where(*rows_of(results, trial), results.c.step > step))
        query = (
            sa.select(results.c.metrics).where(*rows_of(results, trial)).order_by(results.c.step)
        )
        return {k: v for metrics in self._execute(query).scalars() for k, v in metrics.items()}

    def result(self, experiment: str, trial: int, step: int) -> Metrics:
        there = results.c.experiment == experiment, results.c.trial == trial, results.c.step == step
        return self._execute(sa.select(results.c.metrics).where(*there)).scalar() or {}

    def best_result(self, trial: TrialRow) -> tuple[int | None, float | None]:
        query = sa.select(results.c.step, results.c.score).where(
            *rows_of(results, trial), results.c.score.is_not(None)
        )
        row = self._execute(query.order_by(results.c.score, results.c.step).limit(1)).first()
        return (row.step, row.score) if row else (None, None)

    def add_output(self, trial: TrialRow, text: str) -> None:
        """Append to a trial's output, and delete the oldest part once it is over the limit."""
        trial.output_size += len(text.encode())
        row = {"experiment": trial.experiment, "trial": trial.number, "upto": trial.output_size}
        self._insert_output(row | {"text": text})
        if (oldest := trial.output_size - size_limits.OUTPUT_BYTES) > 0:
            self._execute(output.delete().where(*rows_of(output, trial), output.c.upto <= oldest))

    def last_output(self, trial: TrialRow, size: int) -> str:
        """Read at least `size` bytes from the end of a trial's stored output."""
        query = sa.select(output.c.text).where(
            *rows_of(output, trial), output.c.upto > trial.output_size - size
        )
        return "".join(self._execute(query.order_by(output.c.upto)).scalars())

    def stop_unfinished_trials(self, experiment: str, reason: str) -> None:
        unfinished: list[TrialState] = ["pending", "paused"]
        self._execute(
            trials.update()
            .where(trials.c.experiment == experiment, trials.c.state.in_(unfinished))
            .values(state="stopped", reason=reason)
        )

    def stop_trials(self, experiment: str, reasons: Mapping[int, str]) -> None:
        stopped = {"experiment": experiment, "state": "stopped"}
        if reasons:
            self._stop_trial(
                *(stopped | {"number": n, "reason": why} for n, why in reasons.items())
            )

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
