"""Moves one experiment between its states: running, paused, finished, failed and cancelled."""

import contextlib
import dataclasses
import itertools
import threading
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

from rungway.common import size_limits
from rungway.common.protocol import Ending
from rungway.service.engine import amending
from rungway.service.engine.assigners.factory import make_assigner
from rungway.service.engine.conclusion import conclude
from rungway.service.engine.elastic_scaling import ElasticScaling
from rungway.service.engine.job_queue import JobQueue
from rungway.service.engine.limit_tracker import LimitTracker
from rungway.service.engine.memory_retries import MemoryRetries
from rungway.service.engine.replays import Replays
from rungway.service.engine.results import ResultRecorder
from rungway.service.engine.retention import Retention
from rungway.service.engine.search_runner import SamplerFailed
from rungway.service.engine.workers import WorkerRegistry
from rungway.service.errors import Conflict
from rungway.service.store.rows import ExperimentRow, WorkerRow
from rungway.service.store.text import storable
from rungway.service.store.writer import StoreWriter
from rungway.spec.experiment import amend, load_spec
from rungway.wire import ENDED, ExperimentState

_CLOCK_SAVE_SECONDS = 1.0
_STOPS_AT_ONCE = 400
_CHANGE_NO_WORK = {"name", "trackers"}


class ExperimentController:
    """Owns the parts that run one experiment, and changes its state.

    It is a cache of the database, and is thrown away when a transaction fails. Every method that
    changes something runs inside a transaction, which ends with `finish_transaction`.
    """

    def __init__(
        self,
        writer: StoreWriter,
        row: ExperimentRow,
        lease_seconds: float,
        on_proposal: Callable[[], None],
        registry: WorkerRegistry,
        replays: Replays,
        announces: bool = False,
    ) -> None:
        """With `announces`, its end is marked for the webhook."""
        self.row = row
        self._announces = announces
        self.spec = load_spec(row.spec)
        self.workers = {worker.id: worker for worker in writer.workers(row.id)}
        self.idle_workers: set[str] = set()
        """The workers whose last call found no job."""
        self.fitting = threading.Lock()
        """Held by the call whose ratings are being fitted."""
        self.scaling = ElasticScaling(self.spec, row.warn)
        self.memory_retries = MemoryRetries(row.id, registry)
        self._writer = writer
        self._lease_seconds = lease_seconds
        self._on_proposal = on_proposal
        self._replays = replays
        self.committed_events = writer.event_count(row.id)
        self._standings: Iterator[tuple[int, str | None]] | None = None
        self._standings_at = -1  # the number of events that they follow from
        self._build_parts(self.committed_events)
        self._stored_row = dataclasses.replace(row)

    def _build_parts(self, committed_events: int | None) -> None:
        """Build everything that depends on the spec from what is stored."""
        writer, row, spec = self._writer, self.row, self.spec
        writer.allow_long_pause()
        self.runner = runner = self._replays.runner_for(writer, row.id, spec, committed_events)
        self.retention = retention = Retention(writer, row, spec)
        runner.attach(writer, row, retention, self._on_proposal)
        self.search = runner.search
        self.queue = queue = JobQueue(
            writer,
            row,
            spec,
            runner,
            retention,
            self.workers,
            self._lease_seconds,
            self.memory_retries,
        )
        self.results = ResultRecorder(writer, row, spec, runner, retention, queue)
        self.assigner = make_assigner(spec, runner, queue, self.results, self.idle_workers)
        self.limits = LimitTracker(row, spec.limits, runner.search, queue)

    @property
    def starts_jobs(self) -> bool:
        """Whether jobs may start. While they may not, running trials are asked to save and stop."""
        limits = self.limits
        return (
            self.row.state == "running"
            and limits.seconds_left > 0
            and not limits.is_near_cost_limit
        )

    @property
    def is_sampling(self) -> bool:
        """Whether a job could start, but for the sampler or a call that asks for it."""
        with contextlib.suppress(SamplerFailed):  # That ends the experiment.
            if self.starts_jobs and self.queue.has_room:
                return self.runner.next_decision(self.limits.seconds_left) is not None
        return False

    @property
    def needs_ticks(self) -> bool:
        """Whether anything can change while no call comes. It does not for one that only waits."""
        is_waiting = self.row.state == "running" and self.assigner.has_work
        return bool(self.workers) or not is_waiting

    def tick(self, seconds: float, has_workers: bool, blocked_workers: Container[str]) -> None:
        """Advance the clocks. The time that a worker is blocked counts against no time limit."""
        running, trial_time = self.queue.running, self.spec.limits.trial_time
        if self.row.state == "running" and has_workers and self.search.opened:
            self.limits.unsaved_seconds += seconds
        if self.limits.unsaved_seconds >= _CLOCK_SAVE_SECONDS:
            self.limits.save_clock()
            self.retention.enforce_size_limit(self.search.members)
        self.scaling.watch(running.values())
        jobs_per_worker = Counter(attempt.row.worker for attempt in running.values())
        for attempt in list(running.values()):
            attempt.meter.unread_seconds += seconds / jobs_per_worker[attempt.row.worker]
            attempt.age += 0 if attempt.row.worker in blocked_workers else seconds
            if trial_time and attempt.trial.seconds + attempt.age > trial_time:
                error = f"it ran past limits.trial_time ({trial_time:g} s)"
                self.results.end(attempt, Ending(outcome="failed", error=error))
                self.remove_worker(attempt.row.worker, "was ended for its trial's hang", False)

    # Workers

    def add_worker(self, worker: WorkerRow) -> None:
        self._writer.add(worker)
        self.workers[worker.id] = worker

    def remove_worker(self, id: str, cause: str, blame: bool) -> None:
        """Remove a worker and retry its jobs. With `blame`, its trials may have caused its end."""
        held = self.queue.held_by(id)
        if blame and id in self.workers:
            summary = storable(cause).partition("\n")[0]
            blame = not self.scaling.fall_back(self.workers[id].ranks, f"a worker {summary}")
            if blame and held:
                self.results.warn(f"a worker was replaced, as it {summary}")
        for attempt in held:
            # Of several trials, none is blamed: they are retried apart until the culprit is alone.
            self.results.end_lost(attempt, cause, blame and len(held) == 1)
        if blame:
            self.assigner.on_crash([attempt.row.trial for attempt in held])
        self.idle_workers.discard(id)
        if worker := self.workers.pop(id, None):
            self._writer.remove(worker)

    # Users' commands

    def pause(self) -> None:
        self.require_state("paused", "running", "paused")
        self._enter("paused", None)

    def resume(self) -> None:
        self.require_state("resumed", "running", "paused")
        self._enter("running", None)

    def cancel(self) -> None:
        self.require_state("cancelled", "running", "paused", "cancelled")
        self._end("cancelled", None, "the experiment was cancelled")

    def amend(self, change: Mapping[str, Any], commit: str | None = None) -> None:
        """Change the spec. An ended experiment goes on, if that leaves it work.

        `commit` is the git commit of the new code, if the change has any.
        """
        amending.require_unchanged(self.row.spec, change.get("expected") or {})
        if (keys := change.keys() - {"expected"}) and keys <= _CHANGE_NO_WORK:
            self.spec = amend(self.spec, change)
            self.row.spec = self.spec.as_json()
            return
        self.require_state("changed", "running", "paused", "finished", "failed")
        before, spec = self.spec, amend(self.spec, change)
        amending.check(self._writer, self.row, before, spec)
        if spec.resources != before.resources:
            self.scaling = ElasticScaling(spec, self.row.warn)
        outdated = before.warnings()
        kept = [w for w in self.row.warnings if w not in outdated and not amending.is_of_limits(w)]
        self.spec, self.row.spec, self.row.warnings = spec, spec.as_json(), spec.warnings() + kept
        for warning in amending.warnings(self._writer, self.row, before, spec):
            self.row.warn(warning)
        self.runner.store_revision(*amending.apply(self._writer, self.row, before, spec, commit))
        self.rebuild()

    def rebuild(self, reopens: bool = True) -> None:
        """Go on from what is stored now. With `reopens`, an experiment that had ended does too."""
        earlier, unsaved_seconds = self.queue.running, self.limits.unsaved_seconds
        self.retention.flush()
        self.runner.flush()
        obsolete = self.retention.obsolete
        # Events that a worker's call has just caused would not be the same in a second try.
        is_repeatable = self.runner.seen_count == self.committed_events
        self._build_parts(self.committed_events if is_repeatable else None)
        self._standings = None
        self.retention.obsolete += obsolete
        self.runner.keep_donors()
        self.limits.unsaved_seconds = unsaved_seconds
        self.limits.check_timeout()
        for number, attempt in self.queue.running.items():
            attempt.age, attempt.meter = earlier[number].age, earlier[number].meter
        if reopens and self.row.state in ENDED:
            self._enter("running", None)
            for trial in map(self.queue.trial, self.queue.pending):
                trial.state, trial.reason = "pending", None
                self._writer.save(trial)
        self.assigner.on_amended()

    def adopt_declared(self) -> None:
        """Search the parameters that trials have just declared."""
        if declared := self.runner.declared:
            self.spec = load_spec(self.row.spec | {"space": self.row.spec["space"] | declared})
            self.row.spec = self.spec.as_json()
            self.rebuild(reopens=False)

    def is_outdated(self, worker: WorkerRow) -> bool:
        """Return whether the code or `max_steps` has changed since the worker began."""
        known = worker.max_steps or self.spec.planned_steps
        return (worker.version, known) != (self.row.version, self.spec.max_steps)

    def require_state(self, action: str, *states: ExperimentState) -> None:
        if self.row.state not in states:
            fix = "" if self.row.state == "cancelled" else "; raise its limits to go on"
            raise Conflict(
                f"experiment {self.row.id} is {self.row.state}, so it cannot be {action}{fix}"
            )

    # Ending

    def finish_transaction(self) -> None:
        """End the experiment if it is over, and write what is still only in memory."""
        self.assigner.has_work = False
        if self.row.state == "running":
            try:
                if self._is_over():
                    self._conclude()
            except SamplerFailed as error:
                self.fail(str(error))
        self.retention.flush()
        self.runner.flush()
        self.committed_events = self.runner.saved_count
        self.row.early_rungs = self.search.status.early_rungs
        if self.row != self._stored_row:
            self._writer.save(self.row)
            self._stored_row = dataclasses.replace(self.row)

    def _is_over(self) -> bool:
        if self.limits.check() or self._has_search_failed:
            return True
        if not self.starts_jobs:
            return not self.queue.running
        # A plugin may fail while the assigner looks.
        return not self.assigner.look_for_work(self.limits.seconds_left) or self._has_search_failed

    @property
    def _has_search_failed(self) -> bool:
        search_status = self.search.status
        return search_status.has_too_many_failures or search_status.fault is not None

    def end_if_search_failed(self) -> None:
        if self.row.state == "running" and self._has_search_failed:
            self._conclude()

    def _conclude(self) -> None:
        limit = self.limits.ending_limit()
        if self._standings is None or self._standings_at != self.runner.seen_count:
            self._conclusion = conclude(
                self._writer, self.row, self.spec, self.search.status, limit
            )
            self._standings, self._standings_at = self.search.standings(), self.runner.seen_count
        state, reason = self._conclusion
        if state == "failed":
            self.fail(reason or "")
            return
        # A large search takes several transactions to give each waiting trial its reason.
        most, ended = None if self.queue.running else _STOPS_AT_ONCE, f"{limit} ended the search"
        some = list(itertools.islice(self._standings, most))
        self._writer.stop_trials(
            self.row.id, {n: f"{storable(why)} ({ended})" for n, why in some if why}
        )
        if len(some) != most:
            self._end("finished", reason, f"it was not among the best when {ended}")

    def fail(self, reason: str) -> None:
        self._end("failed", storable(reason)[-size_limits.ERROR_LENGTH :], "the experiment failed")

    def _end(self, state: ExperimentState, reason: str | None, trial_reason: str) -> None:
        held = list(self.queue.running.values())
        for attempt in held:
            self.results.end(attempt, Ending(outcome="interrupted"))
        # Removing a worker any earlier would count the rest of its batch as lost.
        for worker in {attempt.row.worker for attempt in held}:
            self.remove_worker(worker, "was ended with its experiment", blame=False)
        self._writer.stop_unfinished_trials(self.row.id, trial_reason)
        self.retention.enforce_size_limit(self.search.members)
        self._enter(state, reason)

    def _enter(self, state: ExperimentState, reason: str | None) -> None:
        self._standings = None
        self.limits.save_clock()
        if state != self.row.state:
            self.row.is_unannounced = self._announces and state in ("finished", "failed")
        self.row.state, self.row.reason = state, reason
