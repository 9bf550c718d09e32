"""Tracks which of an experiment's trials wait for a worker and which run, and starts their jobs."""

from collections import deque
from collections.abc import Iterator, Mapping

from rungway.common.protocol import Job, OpponentSnapshot, Update
from rungway.search.events import MANUAL, Opened, Stopped
from rungway.search.schedulers.base import Move
from rungway.search.search import OpenTrial
from rungway.service.engine.attempt import OpenAttempt
from rungway.service.engine.memory_retries import MemoryRetries
from rungway.service.engine.retention import Retention
from rungway.service.engine.search_runner import SearchRunner
from rungway.service.engine.workers import shape_of
from rungway.service.store.rows import ExperimentRow, TrialRow, WorkerRow
from rungway.service.store.text import storable
from rungway.service.store.writer import StoreWriter
from rungway.spec.experiment import Spec
from rungway.spec.resources import AppliedParams, Resources

_RETRAINING = (
    "limits.checkpoint_bytes dropped checkpoints of trials that were promoted later, so "
    "they trained again from step 1"
)


class JobQueue:
    """Every trial that owes the search a result is either in `pending` or in `running`."""

    def __init__(
        self,
        writer: StoreWriter,
        row: ExperimentRow,
        spec: Spec,
        runner: SearchRunner,
        retention: Retention,
        workers: Mapping[str, WorkerRow],
        lease_seconds: float,
        memory_retries: MemoryRetries,
    ) -> None:
        self.workers = workers
        self.running = {
            held.trial: OpenAttempt(
                writer, spec, writer.trial(row.id, held.trial), held, workers[held.worker]
            )
            for held in writer.open_attempts(row.id)
        }
        self._by_worker: dict[str, list[OpenAttempt]] = {}
        for attempt in self.running.values():
            self._by_worker.setdefault(attempt.row.worker, []).append(attempt)
        self.pending = deque(sorted(runner.search.underway.keys() - self.running.keys()))
        self._writer = writer
        self._row = row
        self._spec = spec
        self._runner = runner
        self._search = runner.search
        self._retention = retention
        self._lease_seconds = lease_seconds
        self._memory_retries = memory_retries
        self._resources: dict[str, Resources] = {}

    @property
    def has_room(self) -> bool:
        """Whether `limits.concurrent` allows another job to start."""
        return len(self.running) < self._spec.limits.max_concurrent

    def pending_for(self, worker: str) -> Iterator[int]:
        """Yield the waiting trials, but not those that wait for a GPU with more room."""
        return (trial for trial in self.pending if self._memory_retries.suits(trial, worker))

    @property
    def has_none_ready(self) -> bool:
        """Whether no trial waits, except for a worker whose GPU has more room."""
        return all(self._memory_retries.is_held_back(n, self._is_busy) for n in self.pending)

    def _is_busy(self, worker: str) -> bool:
        return bool(self.held_by(worker))

    def trial(self, number: int) -> TrialRow:
        """Read a trial that is not running. A running trial's row belongs to its attempt."""
        return self._writer.trial(self._row.id, number)

    def all_trials(self) -> list[TrialRow]:
        return self._writer.trials(self._row.id)

    def held_by(self, worker: str) -> list[OpenAttempt]:
        return list(self._by_worker.get(worker, ()))

    def release(self, attempt: OpenAttempt) -> None:
        """Note that an attempt no longer runs."""
        del self.running[attempt.trial.number]
        (held := self._by_worker[attempt.row.worker]).remove(attempt)
        if not held:
            del self._by_worker[attempt.row.worker]

    def attempt_for(self, worker: str, update: Update) -> OpenAttempt | None:
        """Find the attempt that an update is for. Only its own worker may write to a trial."""
        attempt = self.running.get(update["trial"])
        if attempt and (attempt.row.worker, attempt.row.number) == (worker, update["attempt"]):
            return attempt
        return None

    def resources_for(self, setting: AppliedParams | None) -> Resources:
        """Return what a worker with this setting holds."""
        if (key := repr(setting)) not in self._resources:
            self._resources[key] = self._spec.with_applied(setting or {}).resources
        return self._resources[key]

    # Queueing

    def enqueue_new(self, decision: OpenTrial) -> TrialRow:
        """Open a trial, and let it wait for a worker."""
        trial = self._open_trial(decision)
        self._writer.add(trial)
        self.pending.append(trial.number)
        return trial

    def enqueue(self, trial: TrialRow, reason: str | None = None) -> None:
        trial.state, trial.reason = "pending", reason
        self._writer.save(trial)
        self.pending.append(trial.number)

    def carry_out(self, move: Move) -> None:
        """Stop a paused trial, or queue it for its next job, as the scheduler has decided."""
        self._runner.record(move)
        if isinstance(move, Stopped):
            self._writer.stop_trials(self._row.id, {move.trial: storable(move.reason)})
        else:
            self.enqueue(self.trial(move.trial))

    def _open_trial(self, decision: OpenTrial) -> TrialRow:
        opened, checkpoint = self._runner.opening_event(decision), None
        if opened.parent is not None:
            checkpoint = self._retention.donor_checkpoint(opened.parent, opened.start_step)
        return self.record_opened(opened, checkpoint)

    def record_opened(self, opened: Opened, checkpoint: str | None) -> TrialRow:
        """Record a new trial's event, and return its unsaved row. A clone has a `checkpoint`."""
        id, step = self._row.id, opened.start_step
        trial = TrialRow(id, opened.trial, opened.params, opened.origin, opened.parent)
        trial.start_step = trial.step = step
        if opened.parent is not None:
            trial.checkpoint, trial.checkpoint_step = checkpoint, step
            if self._row.version > 1:
                trial.version = self._writer.version_at(id, opened.parent, step)
        self._runner.record(opened)
        return trial

    # Starting jobs. `in_memory` holds the trials that the worker can continue without loading.

    def start_pending(self, number: int, worker: str, in_memory: set[int]) -> Job:
        """Start the job of one waiting trial."""
        self.pending.remove(number)
        return self._start(self.trial(number), worker, in_memory)

    def start_next(self, worker: str, seconds_left: float, in_memory: set[int]) -> Job | None:
        """Start the job that has waited longest, or else the one that the search decides on."""
        if (waiting := next(self.pending_for(worker), None)) is not None:
            return self.start_pending(waiting, worker, in_memory)
        runner = self._runner
        while isinstance(
            decision := runner.next_decision(seconds_left, starts_sampler=True), Stopped
        ):
            self.carry_out(decision)
        if decision is None or decision == "sampling" or self._search.status.fault:
            return None
        if isinstance(decision, OpenTrial):
            return self._start(self._open_trial(decision), worker, in_memory, is_new=True)
        runner.record(decision)
        return self._start(self.trial(decision.trial), worker, in_memory)

    def _start(
        self, trial: TrialRow, worker: str, in_memory: set[int], is_new: bool = False
    ) -> Job:
        number, holder = trial.number, self.workers[worker]
        attempt = self.running[number] = OpenAttempt.open(
            self._writer, self._spec, trial, holder, number in in_memory, is_new
        )
        self._by_worker.setdefault(worker, []).append(attempt)
        if trial.is_stripped and not trial.checkpoint and self._spec.limits.checkpoint_bytes:
            self._row.warn(_RETRAINING)
        return self.job_of(attempt)

    def job_of(self, attempt: OpenAttempt) -> Job:
        """Describe a running attempt's job."""
        trial, number = attempt.trial, attempt.trial.number
        holder = self.workers[attempt.row.worker]
        job = attempt.job(
            self._search.underway[number],
            self._lease_seconds,
            self._runner.first_ancestor(number),
            shape_of(self.resources_for(holder.setting)),
        )
        if self._spec.trial.objective:
            job["params"] = self._runner.proposed[number] | trial.params
            is_listed = trial.origin == "try_first" and bool(self._spec.try_first[number])
            job["is_given"] = (
                is_listed or trial.origin == MANUAL or self._spec.sampler.name == "grid"
            )
        if opponents := self._search.opponents(number):
            job["opponents"] = [
                OpponentSnapshot(
                    trial=point[0],
                    step=point[1],
                    params=params,
                    checkpoint=self._retention.donor_checkpoint(*point),
                    share=share,
                )
                for point, params, share in opponents
            ]
        return job
