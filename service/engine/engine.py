"""The one door to every change. Each call is a transaction, and returns after its commit."""

import hashlib
import hmac
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from rungway.protocol import Address, Shape, SyncAnswer, SyncRequest
from rungway.service.engine.attempt import shape_of
from rungway.service.engine.experiment import Experiment
from rungway.service.engine.janitor import Janitor
from rungway.service.engine.warm_start import recall_earlier
from rungway.service.errors import Conflict, NotFound, Refusal, Unauthorized
from rungway.service.store.ledger import Ledger
from rungway.service.store.rows import ExperimentRow, WorkerRow
from rungway.spec.errors import Fault, SpecError
from rungway.spec.experiment import Spec, fingerprint
from rungway.storage import Storage, checkpoint_prefix, code_key

_FALSE_STARTS = 3
_LOADING_SECONDS = 1800


@dataclass
class Worker:
    """What is known of a worker and need not outlast the service."""

    id: str
    experiment: str
    token_hash: str
    placed: bool = False  # its process has started
    ready: bool = False  # it has loaded the code, and asked for a job
    retiring: bool = False
    silences: list[float] = field(default_factory=lambda: [0])  # of each rank
    address: Address | None = None
    age: float = 0


@dataclass(frozen=True)
class Claim:
    """What an experiment asks of the cluster. Its workers come busiest first."""

    experiment: str
    shape: Shape
    demand: int
    workers: list[Worker]
    ranks: int


def _hash(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


class Engine:
    """Safe to call from any thread. Its only clock for decisions is `tick`."""

    def __init__(self, ledger: Ledger, storage: Storage, lease_seconds: float) -> None:
        self.on_work: Callable[[str], None] = lambda experiment: None
        """Called when an experiment's idle workers should ask again."""
        self.on_demand: Callable[[], None] = lambda: None
        """Called when the workers that experiments need may have changed."""
        self._ledger = ledger
        self._storage = storage
        self._lease_seconds = lease_seconds
        self._janitor = Janitor(storage)
        self._lock = threading.RLock()
        self._cache: dict[str, Experiment] = {}
        self._driven: dict[str, None] = {}  # the experiments to find workers for, oldest first
        self._false_starts: dict[str, int] = {}
        self._draining = False
        with ledger.transaction():
            self._workers = {
                row.id: Worker(row.id, row.experiment, row.token_hash, placed=True, ready=True)
                for row in ledger.workers()
            }

    def close(self) -> None:
        self._janitor.close()

    @contextmanager
    def _changing(self, id: str) -> Iterator[Experiment]:
        with self._lock:
            try:
                with self._ledger.transaction():
                    experiment = self._cache.get(id) or self._load(id)
                    before = experiment.row.state, len(experiment.workers)
                    yield experiment
                    experiment.settle()
            except (Refusal, SpecError):
                raise
            except BaseException:
                self._cache.pop(id, None)  # It may be ahead of the database.
                raise
            self._after_commit(
                experiment, before != (experiment.row.state, len(experiment.workers))
            )

    def _load(self, id: str) -> Experiment:
        row = self._ledger.experiment(id)
        if row is None:
            raise NotFound(f"there is no experiment {id!r}")
        self._cache[id] = Experiment(
            self._ledger, row, self._lease_seconds, lambda: self.on_work(id)
        )
        return self._cache[id]

    def _after_commit(self, experiment: Experiment, changed: bool) -> None:
        id, dispatch = experiment.row.id, experiment.dispatch
        while dispatch.retention.obsolete:
            self._janitor.delete(id, dispatch.retention.obsolete.pop())
        if changed:
            for worker in self._workers_of(id):
                if worker.id not in experiment.workers:
                    del self._workers[worker.id]
            self.on_demand()
        if experiment.has_work or changed:
            self.on_work(id)
        if experiment.row.state == "running" and id in self._driven:
            dispatch.prepare_proposal()
        elif not experiment.workers:
            self._driven.pop(id, None)
            self._cache.pop(id, None)

    def _workers_of(self, experiment: str) -> list[Worker]:
        return [worker for worker in self._workers.values() if worker.experiment == experiment]

    # Users

    def create(self, spec: Spec, idempotency_key: str | None = None) -> str:
        if spec.code and not self._storage.exists(code_key(spec.code)):
            raise SpecError(Fault("code", "is not stored here; send the archive to POST /code"))
        row = ExperimentRow(
            id=secrets.token_hex(5),
            idempotency_key=idempotency_key,
            fingerprint=fingerprint(spec),
            spec=spec.as_json(),
            warnings=spec.warnings(),
            created_at=time.time(),
        )
        with self._lock:
            with self._ledger.transaction():
                earlier = idempotency_key and self._ledger.experiment_with_key(idempotency_key)
                if not earlier:
                    recalled = recall_earlier(self._ledger, spec)
                    self._ledger.add(row)
                    if recalled:
                        self._ledger.add_events(row.id, 0, recalled)
                elif earlier.fingerprint == row.fingerprint:
                    row = earlier
                else:
                    raise Conflict(f"experiment {earlier.id} used this key for another spec")
            self._drive(row.id)
        return row.id

    def command(self, id: str, action: Literal["pause", "resume", "cancel"]) -> None:
        with self._changing(id) as experiment:
            getattr(experiment, action)()
            if action == "resume":
                self._drive(id)

    def amend(self, id: str, change: Mapping[str, Any]) -> None:
        with self._lock:
            with self._changing(id) as experiment:
                before = experiment.spec
                experiment.amend(change)
                self._drive(id)
            after = experiment.spec
            if (before.resources, before.parallel) != (after.resources, after.parallel):
                for worker in self._workers_of(id):  # They were started for the old layout.
                    self.retire(worker)

    def delete(self, id: str) -> None:
        with self._lock:
            with self._changing(id) as experiment:
                if experiment.row.state == "running":
                    raise Conflict(f"experiment {id} is running; cancel it first")
                for worker in list(experiment.workers):
                    experiment.remove_worker(worker, "was ended with its experiment", blame=False)
            with self._ledger.transaction():
                self._ledger.remove(experiment.row)
        self._janitor.delete(id)

    def drive_all(self) -> None:
        """Go on with every running experiment, not only those that are asked for."""
        with self._lock, self._ledger.transaction():
            for id in self._ledger.running_experiments():
                self._drive(id)

    def _drive(self, id: str) -> None:
        self._driven.setdefault(id)
        self._false_starts.pop(id, None)
        self.on_demand()

    # Workers

    def authenticate(self, worker: str, token: str) -> bool:
        known = self._workers.get(worker)
        return known is not None and hmac.compare_digest(known.token_hash, _hash(token))

    def _worker(self, id: str) -> Worker:
        if worker := self._workers.get(id):
            return worker
        raise Unauthorized("this worker was dismissed, or its lease ran out")

    def experiment_of(self, worker: str) -> str:
        return self._worker(worker).experiment

    def heartbeat(self, worker: str, rank: int = 0) -> None:
        silences = self._worker(worker).silences
        if rank < len(silences):
            silences[rank] = 0

    def set_address(self, worker: str, address: Address) -> None:
        self._worker(worker).address = address

    def address_of(self, worker: str) -> Address | None:
        return self._worker(worker).address

    def sync(self, id: str, request: SyncRequest) -> SyncAnswer:
        with self._lock:
            worker = self._worker(id)
            worker.silences[0], worker.placed = 0, True
            if request["wanted"] and not worker.ready:
                worker.ready = True
                self._false_starts.pop(worker.experiment, None)
            with self._changing(worker.experiment) as experiment:
                if id not in experiment.workers:
                    del self._workers[id]
                    self._worker(id)
                return experiment.sync(id, request, worker.retiring, self._draining)

    def sync_unless_busy(self, id: str, request: SyncRequest) -> SyncAnswer | None:
        """As `sync`, for a caller that must not wait for another's transaction."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            return self.sync(id, request)
        finally:
            self._lock.release()

    # The allocator

    def claims(self) -> list[Claim]:
        with self._lock:
            claims = []
            for id in self._driven:
                if experiment := self._cache.get(id):
                    busy = {attempt.row.worker for attempt in experiment.dispatch.attempts.values()}
                    workers = self._workers_of(id)
                    workers.sort(key=lambda w: (w.id not in busy, not w.ready, not w.placed))
                    demand = 0 if self._draining else experiment.demand
                    spec = experiment.spec
                    claims.append(Claim(id, shape_of(spec), demand, workers, spec.resources.ranks))
            return claims

    def worker_ids(self) -> set[str]:
        with self._lock:
            return set(self._workers)

    def enlist(self, id: str) -> tuple[str, str, dict[str, Any]]:
        """A new worker for an experiment: its id, its token, and the spec."""
        token = secrets.token_urlsafe(24)
        row = WorkerRow(f"w{secrets.token_hex(6)}", id, _hash(token))
        with self._changing(id) as experiment:
            experiment.add_worker(row)
            self._workers[row.id] = Worker(
                row.id, id, row.token_hash, silences=[0] * experiment.spec.resources.ranks
            )
        return row.id, token, experiment.row.spec

    def mark_placed(self, id: str) -> None:
        if worker := self._workers.get(id):
            worker.placed = True

    def retire(self, worker: Worker) -> None:
        """Let a worker finish its job and leave."""
        with self._lock:
            if not worker.ready:
                self.remove_worker(worker.id, "was not needed", blame=False)
            elif not worker.retiring:
                worker.retiring = True
                self.on_work(worker.experiment)

    def remove_worker(self, id: str, cause: str, blame: bool) -> None:
        """A worker is gone, or must go. `cause` completes the sentence "The worker ..."."""
        with self._lock:
            if (worker := self._workers.get(id)) is None:
                return
            with self._changing(worker.experiment) as experiment:
                was_busy = bool(experiment.dispatch.held_by(id))
                experiment.remove_worker(id, cause, blame)
                if blame and not worker.ready:
                    self._count_false_start(experiment, cause)
            self._workers.pop(id, None)
            if was_busy:
                self.sweep(worker.experiment)

    def _count_false_start(self, experiment: Experiment, cause: str) -> None:
        id = experiment.row.id
        self._false_starts[id] = self._false_starts.get(id, 0) + 1
        if self._false_starts[id] >= _FALSE_STARTS and experiment.row.state == "running":
            experiment.fail(f"the trial's code could not be loaded; its worker {cause}")

    def sweep(self, id: str) -> None:
        def unneeded(names: list[str]) -> list[str]:
            with self._lock, self._ledger.transaction():
                named = self._ledger.checkpoint_names(id)
                held = self._ledger.open_attempts(id)
            growing = tuple(checkpoint_prefix(attempt.trial, attempt.number) for attempt in held)
            return [name for name in names if name not in named and not name.startswith(growing)]

        self._janitor.sweep(id, unneeded)

    def annotate(self, id: str, waiting_for: str | None, warning: str | None) -> None:
        with self._changing(id) as experiment:
            row = experiment.row
            if row.state == "running":
                row.reason = waiting_for
            if warning and warning not in row.warnings:
                row.warnings = [*row.warnings, warning]

    def tick(self, seconds: float) -> None:
        """Let so much time pass: for leases, `trial_time` and `limits.time`."""
        with self._lock:
            for worker in [worker for worker in self._workers.values() if worker.placed]:
                for rank in range(len(worker.silences)):
                    worker.silences[rank] += seconds
                worker.age += seconds
                if (longest := max(worker.silences)) > self._lease_seconds:
                    cause = f"was silent past its lease of {self._lease_seconds:g} s"
                    if len(worker.silences) > 1:
                        cause = f"lost rank {worker.silences.index(longest)}, which {cause}"
                    self.remove_worker(worker.id, cause, blame=True)
                elif not worker.ready and worker.age > _LOADING_SECONDS:
                    cause = f"was still loading after {_LOADING_SECONDS // 60} minutes"
                    self.remove_worker(worker.id, cause, blame=True)
            for id in list(self._driven):
                with self._changing(id) as experiment:
                    experiment.tick(seconds, any(worker.placed for worker in self._workers_of(id)))

    def drain(self) -> None:
        """Hand out nothing more, and ask every running trial to save and stop."""
        with self._lock:
            self._draining = True
            for id in self._driven:
                self.on_work(id)

    @property
    def is_busy(self) -> bool:
        with self._lock:
            return any(experiment.dispatch.attempts for experiment in self._cache.values())
