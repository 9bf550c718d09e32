"""Makes every write to the database."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa

from rungway.common import size_limits
from rungway.search.events import (
    StoredEvent,
)
from rungway.service.errors import Replaying, Unavailable
from rungway.service.store.finalists import is_repeated
from rungway.service.store.reader import EVENT_KINDS, Row, StoreReader
from rungway.service.store.rows import (
    AttemptRow,
    DonorRow,
    ExperimentRow,
    TokenRow,
    TrialRow,
    WorkerRow,
)
from rungway.service.store.statements import RowStatements, Write, WriteBuffer, insert, update
from rungway.service.store.tables import (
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

_EVENT_NAMES = {kind: name for name, kind in EVENT_KINDS.items()}
_TRIALS_AT_ONCE, _ROWS_AT_ONCE = 100, 1000


class StoreWriter(StoreReader):
    """The one writer. Use it from one thread at a time, and only inside `transaction`."""

    def __init__(self, connection: sa.Connection) -> None:
        self.outage: str | None = None
        """Why nothing can be written. Until `probe` succeeds, nothing is tried."""
        super().__init__(connection)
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
        keys = (
            results.c[name] == sa.bindparam(f"_{name}") for name in ("experiment", "trial", "step")
        )
        self._delete_results = Write(buffer, results.delete().where(*keys))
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
        except Replaying:
            raise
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

    def begin_deletion(self, row: ExperimentRow) -> None:
        """Mark an experiment, so that its deletion goes on after a crash."""
        row.state, row.reason, row.is_unannounced = "cancelled", "it is being deleted", False
        self.save(row)
        self._execute(deleted.insert().values(id=row.id))

    def delete_some(self, id: str) -> bool:
        """Delete a few of a marked experiment's rows. Return whether any are left."""
        for table, keys, count in (
            (events, [events.c.position], _ROWS_AT_ONCE),
            (results, [results.c.trial, results.c.step], _ROWS_AT_ONCE),
            (trials, [trials.c.number], _TRIALS_AT_ONCE),
        ):
            own = table.c.experiment == id
            query = sa.select(*keys).where(own).order_by(*keys).offset(count).limit(1)
            edge = self._execute(query).first()
            before = [sa.tuple_(*keys) < tuple(edge)] if edge else []
            self._execute(table.delete().where(own, *before))
            if edge:
                return True
        self._execute(experiments.delete().where(experiments.c.id == id))
        return False

    def reopen_completed(self, id: str, length: int, max_steps: int) -> None:
        """Let the trials that trained to an old `length` wait there, but for those of finals."""
        completed = trials.update().where(trials.c.experiment == id, trials.c.state == "completed")
        # One that ended by itself keeps its last value at every later step.
        self._execute(completed.where(trials.c.step < length).values(rank_step=max_steps))
        trained, why = (
            completed.where(trials.c.step >= length),
            "max_steps was raised after these finals",
        )
        self._execute(trained.where(is_repeated).values(state="stopped", reason=why))
        self._execute(trained.values(state="paused"))

    def forget(self, id: str) -> None:
        """Note that a deleted experiment's files are gone."""
        self._execute(
            deleted.delete().where(deleted.c.id == id, ~sa.exists().where(experiments.c.id == id))
        )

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

    def add_results(
        self, trial: TrialRow, added: Sequence[tuple[int, Metrics, float | None]]
    ) -> None:
        owner = {"experiment": trial.experiment, "trial": trial.number}
        rows = [
            owner | {"step": step, "metrics": metrics, "score": score}
            for step, metrics, score in added
        ]
        self._insert_results(*rows)

    def replace_results(
        self, experiment: str, revised: Sequence[tuple[int, int, Metrics, float | None]]
    ) -> None:
        """Store results, each a trial, a step, metrics and a score, in place of any there."""
        names = ("experiment", "trial", "step", "metrics", "score")
        if rows := [dict(zip(names, (experiment, *each), strict=True)) for each in revised]:
            self._delete_results(*rows)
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

    def add_output(self, trial: TrialRow, text: str) -> None:
        """Append to a trial's output, and delete the oldest part once it is over the limit."""
        trial.output_size += len(text.encode())
        row = {"experiment": trial.experiment, "trial": trial.number, "upto": trial.output_size}
        self._insert_output(row | {"text": text})
        if (oldest := trial.output_size - size_limits.OUTPUT_BYTES) > 0:
            self._execute(output.delete().where(*rows_of(output, trial), output.c.upto <= oldest))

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
