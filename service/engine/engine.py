"""The one door to every change. Each call is a transaction, and returns after its commit."""

import hmac
import logging
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

from rungway.common.frozen_tensors import FROZEN
from rungway.common.protocol import Address, SyncAnswer, SyncRequest
from rungway.common.storage import Storage, checkpoint_prefix, code_key
from rungway.common.usage import DEFAULT_PRICES, Prices, hourly_price
from rungway.service.engine.checkpoint_collector import CheckpointCollector
from rungway.service.engine.claims import Claim, claim_of
from rungway.service.engine.experiment import Experiment
from rungway.service.engine.tokens import Tokens
from rungway.service.engine.warm_start import recall_earlier
from rungway.service.engine.workers import Worker, hash_token
from rungway.service.errors import Conflict, NotFound, Refusal, Unauthorized, Unavailable
from rungway.service.store.rows import ADMIN, ExperimentRow, WorkerRow
from rungway.service.store.writer import StoreWriter
from rungway.spec.errors import Fault, SpecError
from rungway.spec.experiment import Spec, fingerprint
from rungway.spec.resources import Setting

_log = logging.getLogger(__name__)

_FALSE_STARTS = 3
_QUIET_CALLS_A_SECOND = 100  # of all workers together, as far as their leases allow


class Engine:
    """Safe to call from any thread. Its only clock for decisions is `tick`."""

    def __init__(
        self,
        ledger: StoreWriter,
        storage: Storage,
        lease_seconds: float,
        prices: Prices = DEFAULT_PRICES,
    ) -> None:
        self.on_work: Callable[[str], None] = lambda experiment: None
        """Called when an experiment's idle workers should ask again."""
        self.on_demand: Callable[[], None] = lambda: None
        """Called when the workers that experiments need may have changed."""
        self._ledger = ledger
        self._storage = storage
        self._lease_seconds = lease_seconds
        self._prices = prices
        self._janitor = CheckpointCollector(storage)
        self._lock = threading.RLock()
        self._cache: dict[str, Experiment] = {}
        self._driven: dict[str, None] = {}  # the experiments to find workers for, oldest first
        self._false_starts: dict[str, int] = {}
        self._draining = self._drives_all = False
        self.counts: Counter[Literal["reports", "lost_workers"]] = Counter()
        self.tokens = Tokens(ledger, self._transaction)
        with ledger.transaction():
            self._workers = {row.id: Worker.of(row, has_started=True) for row in ledger.workers()}

    def close(self) -> None:
        self._janitor.close()

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._lock, self._ledger.transaction():
            yield

    @contextmanager
    def _changing(self, id: str) -> Iterator[Experiment]:
        with self._lock:
            self._require_database()
            try:
                with self._ledger.transaction():
                    experiment = self._cache.get(id) or self._load(id)
                    before = experiment.row.state, len(experiment.workers)
                    yield experiment
                    experiment.settle()
            except (Refusal, SpecError):
                if id not in self._driven and not self._workers_of(id):
                    self._cache.pop(id, None)
                raise
            except BaseException:
                self._cache.pop(id, None)  # It may be ahead of the database.
                raise
            if (state := experiment.row.state) != before[0]:
                facts = {"experiment": id, "state": state, "reason": experiment.row.reason}
                _log.info("experiment %s is %s", id, state, extra=facts)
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
            if id in self._driven:
                del self._driven[id]
                self.sweep(id)
            self._cache.pop(id, None)

    def _workers_of(self, experiment: str) -> list[Worker]:
        return [
            worker for worker in list(self._workers.values()) if worker.experiment == experiment
        ]

    # Users

    def create(self, spec: Spec, idempotency_key: str | None = None, owner: str = ADMIN) -> str:
        if spec.code and not self._storage.exists(code_key(spec.code)):
            raise SpecError(Fault("code", "is not stored here; send the archive to POST /code"))
        row = ExperimentRow(
            id=secrets.token_hex(5),
            idempotency_key=idempotency_key,
            fingerprint=fingerprint(spec),
            spec=spec.as_json(),
            warnings=spec.warnings(),
            created_at=time.time(),
            owner=owner,
        )
        with self._lock:
            with self._ledger.transaction():
                earlier = idempotency_key and self._ledger.experiment_with_key(idempotency_key)
                if not earlier:
                    self._ledger.allow_long_pause()
                    recalled = recall_earlier(self._ledger, spec)
                    self._ledger.add(row)
                    if recalled:
                        self._ledger.add_events(row.id, 0, recalled)
                elif earlier.fingerprint == row.fingerprint:
                    row = earlier
                else:
                    raise Conflict(f"experiment {earlier.id} used this key for another spec")
            self._drive(row.id)
        _log.info("%s submitted %s", owner, row.id, extra={"experiment": row.id, "owner": owner})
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
                self._ledger.delete_experiment(experiment.row)
        self._janitor.delete(id)

    def drive_all(self) -> None:
        """Go on with every running experiment, not only those that are asked for."""
        self._drives_all = True
        with self._transaction():
            # A paused one may have workers that are still to save.
            for id in [
                *self._ledger.running_experiments(),
                *(w.experiment for w in self._workers.values()),
            ]:
                self._drive(id)

    def sweep_all(self) -> None:
        """For the deletions that an earlier service did not live to make."""
        with self._transaction():
            for id in self._ledger.experiment_ids():
                self.sweep(id)

    def _drive(self, id: str) -> None:
        self._driven.setdefault(id)
        self._false_starts.pop(id, None)
        self.on_demand()

    # Workers

    def authenticate(self, worker: str, token: str) -> bool:
        known = self._workers.get(worker)
        return known is not None and hmac.compare_digest(known.token_hash, hash_token(token))

    def _worker(self, id: str) -> Worker:
        if worker := self._workers.get(id):
            return worker
        raise Unauthorized("this worker was dismissed, or its lease ran out")

    def experiment_of(self, worker: str) -> str:
        return self._worker(worker).experiment

    def heartbeat(self, worker: str, rank: int = 0, hindrance: str | None = None) -> None:
        self._worker(worker).hear(rank, hindrance)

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
                answer = experiment.sync(id, request, worker.retiring, self._draining)
            self.counts["reports"] += sum(len(update["reports"]) for update in request["updates"])
            return answer

    def sync_if_quiet(self, id: str, request: SyncRequest) -> SyncAnswer | None:
        """Most calls of a large search. With no lock, it can at worst hold an order back a call."""
        worker = self._worker(id)
        experiment = self._cache.get(worker.experiment)
        if worker.retiring or self._draining or not experiment:
            return None
        if not experiment.has_nothing_to_say(id, request):
            return None
        worker.hear(0, None)
        seconds = min(len(self._workers) / _QUIET_CALLS_A_SECOND, self._lease_seconds / 6)
        return SyncAnswer(jobs=[], orders=[], retire=False, quiet_seconds=seconds)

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
            self._require_database()
            driven = (self._cache[id] for id in self._driven if id in self._cache)
            return [claim_of(e, self._workers_of(e.row.id), self._draining) for e in driven]

    def worker_ids(self) -> set[str]:
        with self._lock:
            return set(self._workers)

    def enlist(
        self,
        id: str,
        is_detached: bool = False,
        ranks: int | None = None,
        setting: Setting | None = None,
        accelerators: Sequence[str | None] = (),
    ) -> tuple[str, str, dict[str, Any]]:
        """A new worker for an experiment: its id, its token, and the spec as it is to see it.

        `accelerators` are the kinds that its ranks' nodes have.
        """
        token = secrets.token_urlsafe(24)
        row = WorkerRow(f"w{secrets.token_hex(6)}", id, hash_token(token), is_detached=is_detached)
        with self._changing(id) as experiment:
            spec = experiment.spec.under(setting or {})
            held = spec.resources
            row.ranks = ranks if ranks in held.widths else held.widths[0]
            row.setting, row.gpus = setting, held.gpus * row.ranks
            kinds = accelerators or [held.accelerator] * row.ranks
            row.price = (
                sum(hourly_price(self._prices, held.cpus, held.gpus, k) for k in kinds) / 3600
            )
            if spec.limits.cost and not row.price:
                experiment.row.warn("its workers' price is 0, so limits.cost cannot end it")
            experiment.add_worker(row)
            self._workers[row.id] = Worker.of(row, has_started=False)
            self._workers[row.id].false_starts = self._false_starts.get(id, 0)
        return row.id, token, spec.on_ranks(row.ranks)

    def release_attached_workers(self) -> None:
        """Those that cannot outlive their service. Their trials go back in the queue."""
        for worker in list(self._workers.values()):
            if not worker.can_outlive_service:
                self.remove_worker(worker.id, "went down with the service", blame=False)

    def mark_placed(self, id: str) -> None:
        if worker := self._workers.get(id):
            worker.placed = True

    def retire(self, worker: Worker) -> None:
        """Let a worker leave: at its step's end if its trial can save, else at its job's."""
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
                # One that leaves in good order, between two jobs, is to blame for nothing.
                experiment.remove_worker(id, cause, blame and (was_busy or not worker.ready))
                # Workers that start together and die together, as with their node, count once.
                is_retry = worker.false_starts == self._false_starts.get(worker.experiment, 0)
                if blame and is_retry and not worker.ready:
                    self._count_false_start(experiment, cause)
            self._workers.pop(id, None)
            if was_busy:
                self.counts["lost_workers"] += 1
                facts = {"worker": id, "experiment": worker.experiment}
                _log.info("worker %s %s", id, cause.splitlines()[0], extra=facts)
                self.sweep(worker.experiment)

    def _count_false_start(self, experiment: Experiment, cause: str) -> None:
        id = experiment.row.id
        self._false_starts[id] = self._false_starts.get(id, 0) + 1
        if self._false_starts[id] >= _FALSE_STARTS and experiment.row.state == "running":
            experiment.fail(f"its workers could not start; the last {cause}")

    def sweep(self, id: str) -> None:
        def unneeded(names: list[str]) -> list[str]:
            with self._transaction():
                if not names:
                    self._ledger.forget(id)
                named = self._ledger.checkpoint_names(id)
                held = self._ledger.open_attempts(id)
            growing = tuple(checkpoint_prefix(attempt.trial, attempt.number) for attempt in held)
            named.add(FROZEN)  # It goes with the experiment.
            return [name for name in names if name not in named and not name.startswith(growing)]

        self._janitor.sweep(id, unneeded)

    def annotate(self, id: str, waiting_for: str | None, warning: str | None) -> None:
        with self._changing(id) as experiment:
            row = experiment.row
            if row.state == "running":
                row.reason = waiting_for
            if warning:
                row.warn(warning)

    def tick(self, seconds: float, blames: bool = True) -> None:
        """Let so much time pass: for leases, `trial_time` and `limits.time`."""
        with self._lock:
            self._require_database()
            placed = [worker for worker in self._workers.values() if worker.placed]
            for worker in placed:
                if cause := worker.tick(seconds, self._lease_seconds):
                    self.remove_worker(worker.id, cause, blames)
            hindered = {worker.id for worker in placed if worker.hindrance}
            working = {w.experiment for w in placed if w.id in self._workers and not w.hindrance}
            for id in list(self._driven):
                with self._changing(id) as experiment:
                    experiment.tick(seconds, id in working, hindered)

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

    # Outages

    @property
    def outage(self) -> str | None:
        return self._ledger.outage

    def _require_database(self) -> None:
        if self.outage:
            raise Unavailable(self.outage)

    def hindrance(self, id: str) -> str | None:
        """Why an experiment stands still, for a cause that cannot or need not be stored."""
        causes = [self.outage, *(worker.hindrance for worker in self._workers_of(id))]
        return next((f"waiting, as {cause}" for cause in causes if cause), None)

    def probe(self) -> None:
        """Call it every second. Raises `Unavailable` for as long as an outage lasts."""
        with self._lock:
            was_out = self.outage
            self._ledger.probe()
            if was_out:  # A commit whose answer was lost may have changed anything.
                self.excuse_silences()
                self.tokens.reload()
                if self._drives_all:
                    self.drive_all()

    def excuse_silences(self) -> None:
        """Workers that found no service may take a whole call's timeout to try again."""
        with self._lock:
            for worker in self._workers.values():
                worker.silences = [-self._lease_seconds] * len(worker.silences)
