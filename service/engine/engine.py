"""The entry point for every change that users, workers and the allocator ask for."""

import logging
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Literal, TypeVar

from rungway.common.protocol import SyncAnswer, SyncRequest
from rungway.common.storage import Storage, code_key, mirror_key
from rungway.common.usage import DEFAULT_PRICES, Prices
from rungway.search.budget.cost import price_per_second
from rungway.service.engine.checkpoint_collector import CheckpointCollector
from rungway.service.engine.experiment import ExperimentController
from rungway.service.engine.external import ExternalCalls
from rungway.service.engine.importing import PastTrial, import_trials
from rungway.service.engine.steering import Steering
from rungway.service.engine.tokens import Tokens
from rungway.service.engine.transactions import TransactionManager
from rungway.service.engine.warm_start import recall_earlier
from rungway.service.engine.worker_calls import answer_call, is_quiet_call
from rungway.service.engine.workers import DISMISSED, WorkerRegistry, WorkerState, hash_token
from rungway.service.engine.workload import Workload, workload_of
from rungway.service.errors import Conflict, NotFound, Refusal, Replaying, Unauthorized
from rungway.service.store.database import Database
from rungway.service.store.rows import ADMIN, ExperimentRow, WorkerRow, new_version
from rungway.service.store.writer import StoreWriter
from rungway.spec.errors import Fault, SpecError
from rungway.spec.experiment import Spec, fingerprint, parse_amendment
from rungway.spec.resources import AppliedParams
from rungway.wire import ENDED

_log = logging.getLogger(__name__)

_T = TypeVar("_T")

_MOST_FAILED_STARTS = 3
_QUIET_CALLS_A_SECOND = 100  # of all workers together, as far as their leases allow


class Engine:
    """Turns each request into a transaction, and returns after its commit.

    It is safe to call from any thread. Its decisions use no clock but `tick`.
    """

    def __init__(
        self,
        database: Database,
        storage: Storage,
        lease_seconds: float,
        prices: Prices = DEFAULT_PRICES,
    ) -> None:
        self._writer = writer = StoreWriter(database.writer)
        self._storage = storage
        self._lease_seconds = lease_seconds
        self._prices = prices
        self.collector = CheckpointCollector(storage)
        self._is_draining = self._activates_all = False
        self.counts: Counter[Literal["reports", "lost_workers"]] = Counter()
        with writer.transaction():
            self.workers = WorkerRegistry(writer.workers())
        self.transactions = TransactionManager(
            database, writer, self.workers, self.collector, lease_seconds
        )
        self.tokens = Tokens(writer, self.transactions.plain)
        self.external = ExternalCalls(writer, storage, self.transactions, self.workers)
        self._lock = self.transactions.lock
        self._patiently = self.transactions.replays.patiently
        self._workloads: dict[str, Workload] = {}
        self._is_closed = False

    def close(self) -> None:
        self._is_closed = True
        self.transactions.replays.close()
        self.collector.close()

    # Users

    def create(
        self,
        spec: Spec,
        idempotency_key: str | None = None,
        owner: str = ADMIN,
        commit: str | None = None,
        is_paused: bool = False,
    ) -> str:
        """Start an experiment, and return its id. A repeated key returns the earlier one's."""
        self._require_code(spec.code)
        row = ExperimentRow(
            id=secrets.token_hex(5),
            idempotency_key=idempotency_key,
            fingerprint=fingerprint(spec),
            spec=spec.as_json(),
            warnings=spec.warnings(),
            created_at=time.time(),
            owner=owner,
            state="paused" if is_paused else "running",
        )
        row.versions = [new_version(1, row.spec, commit, row.created_at)]
        recalled = []
        if spec.warm_start:
            with self.transactions.reading() as reader:
                if not (idempotency_key and reader.experiment_with_key(idempotency_key)):
                    recalled = recall_earlier(reader, spec, self.transactions.pacer)
        with self._lock:
            with self._writer.transaction():
                earlier = idempotency_key and self._writer.experiment_with_key(idempotency_key)
                if not earlier:
                    self._writer.add(row)
                    if recalled:
                        self._writer.add_events(row.id, 0, recalled)
                elif earlier.fingerprint == row.fingerprint:
                    row = earlier
                else:
                    raise Conflict(f"experiment {earlier.id} used this key for another spec")
            self.transactions.activate(row.id)
        _log.info("%s submitted %s", owner, row.id, extra={"experiment": row.id, "owner": owner})
        return row.id

    def command(self, id: str, action: Literal["pause", "resume", "cancel"]) -> None:
        def change(experiment: ExperimentController) -> None:
            getattr(experiment, action)()
            if action == "resume":
                self.transactions.activate(id)

        self._change(id, change)

    def _change(self, id: str, change: Callable[[ExperimentController], _T]) -> _T:
        """Run a user's transaction, which waits for any replay that it needs."""

        def attempt() -> _T:
            with self.transactions.changing(id) as experiment:
                return change(experiment)

        return self._patiently(id, attempt)

    def _require_code(self, code: str | None) -> None:
        if code and not self._storage.exists(code_key(code)):
            raise SpecError(Fault("code", "is not stored here; send the archive to POST /code"))

    def amend(self, id: str, change: Mapping[str, Any], commit: str | None = None) -> None:
        """Change an experiment's spec, and retire the workers that no longer fit it."""
        self._require_code(parse_amendment(change).code)
        self._patiently(id, lambda: self._amend(id, change, commit))

    def _amend(self, id: str, change: Mapping[str, Any], commit: str | None) -> None:
        with self._lock:
            with self.transactions.changing(id) as experiment:
                before = experiment.spec
                experiment.amend(change, commit)
                self.transactions.activate(id)
            after = experiment.spec
            has_new_layout = (before.resources, before.parallel) != (
                after.resources,
                after.parallel,
            )
            for worker in self.workers.of_experiment(id):
                row = experiment.workers.get(worker.id)
                if has_new_layout or (row and experiment.is_outdated(row)):
                    self.retire(worker)

    def steer(self, id: str, act: Callable[[Steering], _T]) -> _T:
        """Run a transaction that acts on an experiment's trials."""

        def change(experiment: ExperimentController) -> _T:
            outcome = act(Steering(self._writer, experiment))
            if experiment.row.state == "running":
                self.transactions.activate(id)
            return outcome

        return self._change(id, change)

    def import_trials(self, id: str, trials: Sequence[PastTrial]) -> None:
        """Add trials that ran elsewhere."""
        self._change(id, lambda experiment: import_trials(self._writer, experiment, trials))

    @contextmanager
    def row(self, id: str) -> Iterator[ExperimentRow]:
        """Run a transaction that changes only what describes an experiment, such as its tags."""
        with self._lock:
            if id in self.transactions.cache:
                with self.transactions.changing(id) as experiment:
                    yield experiment.row
            else:
                with self.transactions.plain():
                    yield (row := self.transactions.stored_row(id))
                    self._writer.save(row)

    def unannounced(self) -> list[ExperimentRow]:
        """List the experiments whose end the webhook has not been told."""
        with self.transactions.plain():
            return self._writer.unannounced_experiments()

    def unused_code(self, archives: Iterable[str]) -> set[str]:
        """Return those of the archives that no experiment names."""
        with self.transactions.reading() as reader:
            return set(archives) - reader.code_in_use()

    def spare_checkpoints(self, id: str) -> tuple[int, int]:
        """Count an ended experiment's trials that do not lead, and their checkpoints' bytes."""
        with self.transactions.reading() as reader:
            row = reader.experiment(id)
            has_ended = row and row.state in ENDED
            spare = reader.spare_checkpoint_holders(row) if row and has_ended else []
        return len(spare), sum(trial.checkpoint_bytes for trial in spare)

    def free_code(self, archive: str) -> None:
        """Delete an archive now, unless an experiment has come to name it."""
        with self._lock:
            if self.unused_code([archive]):
                self._storage.delete(code_key(archive))

    def replace_warning(self, id: str, start: str, cause: str | None) -> None:
        """Remove the warnings that begin with `start`, and add one if there is a cause."""
        with self.row(id) as row:
            row.warnings = [warning for warning in row.warnings if not warning.startswith(start)]
            if cause:
                row.warn(start + cause)

    def delete(self, id: str) -> None:
        self._patiently(id, lambda: self._begin_deletion(id))
        self._finish_deletion(id)

    def _begin_deletion(self, id: str) -> None:
        def refuse_if_running(row: ExperimentRow) -> None:
            if row.state == "running":
                raise Conflict(f"experiment {id} is running; cancel it first")

        with self._lock:
            self.transactions.replays.require_idle(id)
            if self.workers.of_experiment(id):
                with self.transactions.changing(id) as experiment:
                    refuse_if_running(experiment.row)
                    for worker in list(experiment.workers):
                        experiment.remove_worker(worker, "was ended with its experiment", False)
            with self._writer.transaction():
                refuse_if_running(row := self.transactions.stored_row(id))
                self._writer.begin_deletion(row)
            self.transactions.cache.pop(id, None)
            self.transactions.active.pop(id, None)
            self.transactions.replays.forget(id)

    def _finish_deletion(self, id: str) -> None:
        """Delete a marked experiment's rows a few at a time, and leave the lock free in between."""
        while True:
            with self.transactions.plain():
                if self._is_closed:
                    return
                began = time.monotonic()
                if not self._writer.delete_some(id):
                    break
            self.transactions.pacer.rest_after(time.monotonic() - began)
        self.collector.delete(id)
        self.collector.delete_key(mirror_key(id))

    # Workers

    def sync(self, id: str, request: SyncRequest) -> SyncAnswer:
        """Renew a worker's lease, store its updates, and give it orders and jobs."""
        with self._fitting_ratings(self._note_call(id), request):
            (answer,) = self.sync_together([(id, request)])
        if isinstance(answer, Refusal):
            raise answer
        return answer

    def _note_call(self, id: str) -> WorkerState:
        worker = self.workers.require(id)
        worker.renew_lease()
        self.transactions.replays.require_idle(worker.experiment)
        self.transactions.pacer.note_call()
        return worker

    def sync_together(self, calls: Sequence[tuple[str, SyncRequest]]) -> list[SyncAnswer | Refusal]:
        """Answer calls of one experiment's workers with one commit, or say why each is refused."""
        with self._lock:
            workers = [self._note_call(id) for id, _ in calls]
            answers: list[SyncAnswer | Refusal] = []
            with self.transactions.changing(workers[0].experiment) as experiment:
                for worker, (_, request) in zip(workers, calls, strict=True):
                    if answers:
                        experiment.finish_transaction()
                    try:
                        answers.append(self._answer(experiment, worker, request))
                    except Refusal as refusal:  # It comes before the call has changed anything.
                        answers.append(refusal)
            for (_, request), answer in zip(calls, answers, strict=True):
                if not isinstance(answer, Refusal):
                    self.counts["reports"] += sum(len(u["reports"]) for u in request["updates"])
            return answers

    def _answer(
        self, experiment: ExperimentController, worker: WorkerState, request: SyncRequest
    ) -> SyncAnswer:
        worker.placed = True
        if request["wanted"] and not worker.ready:
            worker.ready = True
            self.workers.reset_failed_starts(worker.experiment)
        if (row := experiment.workers.get(worker.id)) is None:
            self.workers.discard(worker.id)
            raise Unauthorized(DISMISSED)
        return answer_call(
            self._writer, experiment, row, request, worker.retiring, self._is_draining
        )

    def is_slow(self, id: str, request: SyncRequest) -> bool:
        """Return whether a call ends a league's job, so that all ratings must be fitted."""
        experiment = self.transactions.cache.get(self.workers.require(id).experiment)
        has_ratings = experiment is not None and bool(experiment.spec.derived)
        return has_ratings and any("ending" in update for update in request["updates"])

    @contextmanager
    def _fitting_ratings(self, worker: WorkerState, request: SyncRequest) -> Iterator[None]:
        """Fit the ratings that a call will need, outside the lock and for one call at a time."""
        experiment = self.transactions.cache.get(worker.experiment)
        if experiment is None or not self.is_slow(worker.id, request):
            yield
            return
        with worker.kept_waiting(), experiment.fitting:
            with self._lock:
                fits = [experiment.results.fit_ahead(worker.id, u) for u in request["updates"]]
            for fit in filter(None, fits):
                fit()
            yield

    def sync_if_quiet(self, id: str, request: SyncRequest) -> SyncAnswer | None:
        """Answer a call that has no news, as most of a large search are. Otherwise return None.

        It takes no lock. At worst, that delays an order until the worker's next call.
        """
        worker = self.workers.require(id)
        experiment = self.transactions.cache.get(worker.experiment)
        if worker.retiring or self._is_draining or not experiment:
            return None
        if not is_quiet_call(experiment, id, request):
            return None
        worker.renew_lease()
        seconds = min(len(self.workers) / _QUIET_CALLS_A_SECOND, self._lease_seconds / 6)
        return SyncAnswer(jobs=[], orders=[], retire=False, quiet_seconds=seconds)

    def sync_unless_busy(self, id: str, request: SyncRequest) -> SyncAnswer | None:
        """Call `sync`, or return None if that would wait for another thread's transaction."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            return self.sync(id, request)
        finally:
            self._lock.release()

    # The allocator

    def workloads(self) -> list[Workload]:
        """Return what each active experiment needs from the cluster, oldest first."""
        with self._lock:
            self.transactions.require_database()
            cache, workers = self.transactions.cache, self.workers.by_experiment()
            known, changed = self._workloads, self.transactions.changed

            def describe(id: str) -> Workload:
                if id in known and not (id in changed or id in workers or self._is_draining):
                    return known[id]
                return workload_of(cache[id], workers.get(id, []), self._is_draining)

            self._workloads = {
                id: describe(id)
                for id in self.transactions.active
                if id in cache and not cache[id].spec.trial.external
            }
            changed.clear()
            return list(self._workloads.values())

    def worker_ids(self) -> set[str]:
        """Return the workers that should be on Ray."""
        with self._lock:
            return {worker.id for worker in self.workers.all() if not worker.lease_seconds}

    def register_worker(
        self,
        id: str,
        is_detached: bool = False,
        ranks: int | None = None,
        setting: AppliedParams | None = None,
        accelerators: Sequence[str | None] = (),
    ) -> tuple[str, str, dict[str, Any]]:
        """Register a new worker. Return its id, its token, and the spec as it is to see it.

        `accelerators` are the kinds that the nodes of its ranks have.
        """
        token = secrets.token_urlsafe(24)
        row = WorkerRow(f"w{secrets.token_hex(6)}", id, hash_token(token), is_detached=is_detached)
        with self.transactions.changing(id) as experiment:
            spec = experiment.spec.with_applied(setting or {})
            held = spec.resources
            row.ranks = ranks if ranks in held.world_sizes else held.world_sizes[0]
            row.version, row.max_steps = experiment.row.version, spec.max_steps
            row.setting, row.gpus = setting, sum(map(held.gpus_of, range(row.ranks)))
            kinds = accelerators or [held.accelerator] * row.ranks
            row.price = price_per_second(self._prices, held, kinds)
            if spec.limits.cost and not row.price:
                experiment.row.warn("its workers' price is 0, so limits.cost cannot end it")
            experiment.add_worker(row)
            self.workers.add(row)
        version = {"code_version": row.version} if row.version > 1 else {}
        return row.id, token, spec.on_ranks(row.ranks) | version

    def retire(self, worker: WorkerState) -> None:
        """Let a worker leave: after its step if its trial can save, and else after its job."""
        with self._lock:
            if not worker.ready:
                self.remove_worker(worker.id, "was not needed", blame=False)
            elif not worker.retiring:
                worker.retiring = True
                self.transactions.on_work(worker.experiment)

    def remove_worker(self, id: str, cause: str, blame: bool) -> None:
        """Remove a worker that is gone or must go. `cause` completes "The worker ..."."""
        with self._lock:
            if (worker := self.workers.find(id)) is None:
                return
            blame &= not self._is_draining  # What stops the service may have reached it too.
            with self.transactions.changing(worker.experiment) as experiment:
                was_busy = bool(experiment.queue.held_by(id))
                # A worker that leaves in good order, between two jobs, is to blame for nothing.
                experiment.remove_worker(id, cause, blame and (was_busy or not worker.ready))
                if blame and not worker.ready:
                    failed_starts = self.workers.count_failed_start(worker) or 0
                    if failed_starts >= _MOST_FAILED_STARTS and experiment.row.state == "running":
                        experiment.fail(f"its workers could not start; the last {cause}")
            self.workers.discard(id)
            if was_busy:
                self.counts["lost_workers"] += 1
                facts = {"worker": id, "experiment": worker.experiment}
                _log.info("worker %s %s", id, cause.splitlines()[0], extra=facts)
                self.transactions.sweep(worker.experiment)

    def annotate(self, id: str, waiting_for: str | None, warning: str | None) -> None:
        """Show on an experiment what it waits for in the cluster, and add a warning."""
        known = self.transactions.cache.get(id)
        is_shown = known and (known.row.reason == waiting_for or known.row.state != "running")
        if known and is_shown and warning in (None, *known.row.warnings):
            return
        with suppress(Replaying, NotFound), self.transactions.changing(id) as experiment:
            row = experiment.row
            if row.state == "running":
                row.reason = waiting_for
            if warning:
                row.warn(warning)

    def tick(self, seconds: float, blames: bool = True) -> None:
        """Advance the clock of the leases, `limits.trial_time` and `limits.time`."""
        with self._lock:
            self.transactions.require_database()
            self.workers.tick(seconds)
            cache, is_replaying = self.transactions.cache, self.transactions.replays.is_busy
            placed = [w for w in self.workers.all() if w.placed and not is_replaying(w.experiment)]
            for worker in placed:
                if cause := worker.tick(seconds, self._lease_seconds):
                    with suppress(Replaying):
                        self.remove_worker(worker.id, cause, blames)
            blocked = {worker.id for worker in placed if worker.blocked_reason}
            working = {
                w.experiment for w in placed if self.workers.find(w.id) and not w.blocked_reason
            }
            for id in list(self.transactions.active):
                if id not in cache or cache[id].needs_ticks:
                    with suppress(Replaying), self.transactions.changing(id) as experiment:
                        experiment.tick(seconds, id in working, blocked)

    # Starting and stopping the service

    def activate_all(self) -> None:
        """Go on with every running experiment, and not only with those that users ask for."""
        self._activates_all = True
        with self.transactions.plain():
            # A paused experiment may have workers that are still to save.
            with_workers = [worker.experiment for worker in self.workers.all()]
            for id in [*self._writer.running_experiments(), *with_workers]:
                self.transactions.activate(id)

    def sweep_all(self) -> None:
        """Delete the checkpoints that an earlier service did not live to delete."""
        with self.transactions.plain():
            for id in self._writer.experiment_ids():
                self.transactions.sweep(id)
            for id in self._writer.half_deleted():
                threading.Thread(target=self._finish_deletion, args=[id], daemon=True).start()

    def release_attached_workers(self) -> None:
        """Remove the workers that cannot outlive their service, and queue their trials again."""
        for worker in self.workers.all():
            if not worker.can_outlive_service:
                with suppress(Replaying):  # The allocator will find that Ray does not have it.
                    self.remove_worker(worker.id, "went down with the service", blame=False)

    def extend_leases(self) -> None:
        """Give every worker a double lease, as one that found no service may be slow to retry."""
        with self._lock:
            for worker in self.workers.all():
                worker.silent_seconds = [-self._lease_seconds] * worker.ranks

    def drain(self) -> None:
        """Start no more jobs, and ask every running trial to save and stop."""
        with self._lock:
            self._is_draining = True
            for id in self.transactions.active:
                self.transactions.on_work(id)

    @property
    def is_busy(self) -> bool:
        """Whether any job is running."""
        with self._lock:
            return any(each.queue.running for each in self.transactions.cache.values())

    # Outages

    @property
    def outage(self) -> str | None:
        """Why the database cannot be written, if it cannot."""
        return self._writer.outage

    def blocked_reason(self, id: str) -> str | None:
        """Say why an experiment stands still, if an outage or a full disk blocks it."""
        causes = [self.outage, *(each.blocked_reason for each in self.workers.of_experiment(id))]
        return next((f"waiting, as {cause}" for cause in causes if cause), None)

    def probe(self) -> None:
        """Check the database, and recover once it is back. Raise `Unavailable` until then."""
        with self._lock:
            had_outage = self.outage
            self._writer.probe()
            if had_outage:  # A commit whose answer was lost may have changed anything.
                self.extend_leases()
                self.tokens.reload()
                if self._activates_all:
                    self.activate_all()
