"""Runs each change to an experiment as one transaction, on a cached copy of its state."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from sqlalchemy.exc import OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeout

from rungway.common.frozen_tensors import FROZEN
from rungway.common.storage import PREPARED, checkpoint_prefix
from rungway.service.engine.checkpoint_collector import CheckpointCollector
from rungway.service.engine.experiment import ExperimentController
from rungway.service.engine.pacing import Pacer
from rungway.service.engine.replays import Replays
from rungway.service.engine.workers import WorkerRegistry
from rungway.service.errors import NotFound, Refusal, Replaying, Unavailable
from rungway.service.store.database import Database
from rungway.service.store.reader import StoreReader
from rungway.service.store.rows import ExperimentRow
from rungway.service.store.writer import StoreWriter
from rungway.spec.errors import SpecError

_log = logging.getLogger(__name__)


class TransactionManager:
    """Holds the engine's lock and its cache, and acts on a change only once it has committed."""

    def __init__(
        self,
        database: Database,
        writer: StoreWriter,
        workers: WorkerRegistry,
        collector: CheckpointCollector,
        lease_seconds: float,
    ) -> None:
        self.on_work: Callable[[str], None] = lambda experiment: None
        """Called when an experiment's idle workers should ask again."""
        self.on_demand: Callable[[], None] = lambda: None
        """Called when the workers that experiments need may have changed."""
        self.announces = False
        """Whether a webhook is to be told when an experiment ends."""
        self.lock = threading.RLock()
        self.cache: dict[str, ExperimentController] = {}
        self.active: dict[str, None] = {}
        """The experiments to find workers for, oldest first."""
        self.changed: set[str] = set()
        """The experiments that have had a transaction since the engine last emptied this."""
        self.pacer = Pacer()
        self.replays = Replays(database, self.pacer, lambda: self.on_demand())
        self._database, self._writer = database, writer
        self._workers = workers
        self._collector = collector
        self._lease_seconds = lease_seconds

    def require_database(self) -> None:
        if self._writer.outage:
            raise Unavailable(self._writer.outage)

    @contextmanager
    def plain(self) -> Iterator[None]:
        """Run a transaction that changes no cached experiment."""
        with self.lock, self._writer.transaction():
            yield

    @contextmanager
    def reading(self) -> Iterator[StoreReader]:
        """Read what has been committed, without the lock."""
        try:
            with self._database.snapshot() as connection:
                yield StoreReader(connection)
        except OperationalError as error:
            cause = str(error.orig).splitlines()[0]
            raise Unavailable(f"the database is not available: {cause}") from None
        except PoolTimeout:
            raise Unavailable("the database is too busy; try again") from None

    @contextmanager
    def changing(self, id: str) -> Iterator[ExperimentController]:
        """Run a transaction on one experiment. It may raise `Replaying`, and change nothing."""
        with self.lock:
            self.require_database()
            self.replays.require_idle(id)
            try:
                with self._writer.transaction():
                    experiment = self.cache.get(id) or self._load(id)
                    before = experiment.row.state, len(experiment.workers)
                    yield experiment
                    experiment.finish_transaction()
            except (Refusal, SpecError):  # These are raised before anything has changed.
                if id not in self.active and not self._workers.of_experiment(id):
                    self.cache.pop(id, None)
                raise
            except Replaying:
                if unchanged := self.cache.pop(id, None):
                    self.replays.keep(id, unchanged.runner, unchanged.committed_events)
                raise
            except BaseException:
                self.cache.pop(id, None)  # It may be ahead of the database.
                raise
            self.replays.forget(id)
            self.changed.add(id)
            if (state := experiment.row.state) != before[0]:
                facts = {"experiment": id, "state": state, "reason": experiment.row.reason}
                _log.info("experiment %s is %s", id, state, extra=facts)
            self._after_commit(experiment, before != (state, len(experiment.workers)))

    def activate(self, id: str) -> None:
        """Have the allocator find workers for an experiment."""
        self.active.setdefault(id)
        self.changed.add(id)
        self._workers.reset_failed_starts(id)
        self.on_demand()

    def sweep(self, id: str) -> None:
        """Have the collector delete an experiment's checkpoints that the database does not name."""

        def unneeded(names: list[str]) -> list[str]:
            if not names:
                with self.plain():
                    self._writer.forget(id)
                return []
            with self.reading() as reader:
                named, held = reader.checkpoint_names(id), reader.open_attempts(id)
            growing = tuple(checkpoint_prefix(attempt.trial, attempt.number) for attempt in held)
            named |= {FROZEN, PREPARED}  # These are deleted only with the experiment.
            return [name for name in names if name not in named and not name.startswith(growing)]

        self._collector.sweep(id, unneeded)

    def stored_row(self, id: str) -> ExperimentRow:
        """Read an experiment's row, inside a transaction."""
        row = self._writer.experiment(id)
        if row is None or (row.state == "cancelled" and id in self._writer.half_deleted()):
            raise NotFound(f"there is no experiment {id!r}")
        return row

    def _load(self, id: str) -> ExperimentController:
        self.cache[id] = ExperimentController(
            self._writer,
            self.stored_row(id),
            self._lease_seconds,
            lambda: self.on_work(id),
            self._workers,
            self.replays,
            self.announces,
        )
        return self.cache[id]

    def _after_commit(self, experiment: ExperimentController, demand_changed: bool) -> None:
        id, obsolete = experiment.row.id, experiment.retention.obsolete
        while obsolete:
            self._collector.delete(id, obsolete.pop())
        if demand_changed:
            for worker in self._workers.of_experiment(id):
                if worker.id not in experiment.workers:
                    self._workers.discard(worker.id)
            self.on_demand()
        if experiment.assigner.has_work or demand_changed:
            self.on_work(id)
        if experiment.row.state == "running" and id in self.active:
            experiment.runner.prefetch_proposal()
        elif not experiment.workers:
            if id in self.active:
                del self.active[id]
                self.sweep(id)
            self.cache.pop(id, None)
