"""Assigns jobs under `apply`, where a trial's parameters say which resources its worker needs."""

import math
from collections.abc import Container, Sequence

from rungway.common.protocol import Job, SyncAnswer
from rungway.search.search import OpenTrial
from rungway.service.engine.assigners.base import JobAssigner, JobRequest, WorkerNeeds
from rungway.service.engine.job_queue import JobQueue
from rungway.service.engine.results import ResultRecorder
from rungway.service.engine.search_runner import SearchRunner
from rungway.spec.experiment import Spec
from rungway.spec.resources import AppliedParams


class PerTrialResourceAssigner(JobAssigner):
    """A worker is started for one setting, and gets only the trials that have that setting.

    Trials are opened before any worker asks, as only their parameters say which worker to start.
    """

    def __init__(
        self, spec: Spec, runner: SearchRunner, queue: JobQueue, results: ResultRecorder
    ) -> None:
        super().__init__(spec, runner, queue)
        self._results = results
        self._settings = {row.number: spec.applied_params(row.params) for row in queue.all_trials()}
        self._is_sampling = False  # whether `_fill_queue` last stopped to wait for the sampler

    def _fill(self, request: JobRequest, answer: SyncAnswer) -> None:
        self._add_jobs(request, answer, min(request.wanted, 1))

    def _next_job(self, request: JobRequest) -> Job | None:
        self._fill_queue(request.seconds_left)
        setting = self._queue.workers[request.worker].setting
        for trial in self._queue.pending_for(request.worker):
            if self._settings[trial] == setting:
                return self._queue.start_pending(trial, request.worker, request.in_memory)
        return None

    def look_for_work(self, seconds_left: float) -> bool:
        queue = self._queue
        self._fill_queue(seconds_left)
        self.has_work = (
            queue.has_room and not queue.has_none_ready and bool(self._match(queue.workers)[0])
        )
        return bool(queue.running or queue.pending or self._is_sampling)

    def startable_jobs(self, seconds_left: float) -> float:
        return len(self._queue.pending)

    def worker_needs(self, workers: Sequence[str], demand: int, is_running: bool) -> WorkerNeeds:
        busy = self._busy_workers()
        in_use, missing = [id for id in workers if id in busy], None
        if demand > len(busy):
            matched, missing = self._match(workers)
            in_use += matched
        if self._is_sampling and is_running and missing is None:
            in_use += [id for id in workers if id not in in_use]  # The next trial may fit them.
        return WorkerNeeds(are_interchangeable=False, in_use=in_use, missing_setting=missing)

    def on_amended(self) -> None:
        for number in set(self._queue.pending) - self._settings.keys():  # A user has added it.
            self._settings[number] = self._spec.applied_params(self._queue.trial(number).params)
        self._fail_excluded_trials()

    def _busy_workers(self) -> set[str]:
        return {attempt.row.worker for attempt in self._queue.running.values()}

    def _match(self, candidates: Container[str]) -> tuple[list[str], AppliedParams | None]:
        """Pair the waiting trials with free workers among the `candidates`.

        Return the paired workers, and the setting of the first trial that is left without one.
        """
        busy = self._busy_workers()
        free = {
            id: worker.setting or {}
            for id, worker in self._queue.workers.items()
            if id not in busy and id in candidates
        }
        matched, missing = [], []
        for setting in (self._settings[trial] for trial in self._queue.pending):
            if worker := next((id for id, own in free.items() if own == setting), None):
                matched.append(worker)
                del free[worker]
            else:
                missing.append(setting)
        return matched, next(iter(missing), None)

    def _fill_queue(self, seconds_left: float) -> None:
        """Queue the search's decisions until a trial needs a worker that does not exist yet."""
        queue, most = self._queue, self._spec.limits.concurrent or math.inf
        self._is_sampling = False
        while (
            len(queue.running) + len(queue.pending) < most and self._match(queue.workers)[1] is None
        ):
            decision = self._runner.next_decision(seconds_left, starts_sampler=True)
            self._is_sampling = decision == "sampling"
            if decision is None or decision == "sampling" or self._search.status.fault:
                return
            if isinstance(decision, OpenTrial):
                trial = queue.enqueue_new(decision)
                self._settings[trial.number] = self._spec.applied_params(trial.params)
                if self._spec.repeats > 1:  # It may repeat a trial that was excluded.
                    self._fail_excluded_trials()
            else:
                queue.carry_out(decision)

    def _fail_excluded_trials(self) -> None:
        """Fail the unstarted trials whose setting the space no longer allows.

        That is how a user frees the trials that wait behind a setting that no node can provide.
        """
        spec = self._spec
        for trial in map(self._queue.trial, list(self._queue.pending)):
            if not (trial.attempts or spec.configurations.keeps(trial.params, spec.apply)):
                error = (
                    f"it had not begun when the space ruled out {spec.applied_params(trial.params)}"
                )
                self._results.fail_pending(trial, error)
