"""Assigns jobs to packs: workers that train several trials at once."""

import math
from collections.abc import Collection, Iterable

from rungway.common.protocol import SyncAnswer
from rungway.search.events import Promoted, Stopped
from rungway.search.factory import sampler_learns
from rungway.service.engine.assigners.base import JobRequest
from rungway.service.engine.assigners.batches import BatchAssigner
from rungway.service.engine.attempt import OpenAttempt
from rungway.service.engine.job_queue import JobQueue
from rungway.service.engine.search_runner import SearchRunner
from rungway.spec.experiment import Spec

_SAMPLER_ROUNDS = 4  # A sampler that learns must see results before it has opened all trials.


class PackAssigner(BatchAssigner):
    """Gives each pack an equal quota of the trials that can run.

    A worker that has not formed a pack gets ordinary jobs, which tell it its quota as `room`.
    """

    def __init__(
        self, spec: Spec, runner: SearchRunner, queue: JobQueue, idle_workers: set[str]
    ) -> None:
        super().__init__(spec, runner, queue)
        self._idle_workers = idle_workers
        self._largest_pack = spec.max_pack_size
        self._waits_for_sampler = (
            spec.pack == "auto" and sampler_learns(spec) and not spec.is_population
        )
        # By trial and stop step, so that a limit ends with the job that was in a crash.
        self._crash_limits: dict[tuple[int, int | None], int] = {}
        self._last_workers: dict[int, str] = {}  # Each may still have its trial in memory.

    def assign(self, request: JobRequest, answer: SyncAnswer) -> None:
        super().assign(request, answer)
        if (jobs := answer["jobs"]) and self._queue.workers[request.worker].ranks == 1:
            quota = self._quota(self.demand(request.seconds_left))
            quota = self._limit_after_crashes(quota, (job["trial"] for job in jobs))
            for job in jobs:
                job["room"] = quota

    def _fill(self, request: JobRequest, answer: SyncAnswer) -> None:
        if not request.is_pack:
            super()._fill(request, answer)
            return
        queue, worker, jobs = self._queue, request.worker, answer["jobs"]
        if request.seconds_left < math.inf:
            answer["seconds_left"] = request.seconds_left
        self._last_workers |= dict.fromkeys(request.in_memory, worker)
        held = [attempt.row.trial for attempt in queue.held_by(worker)]
        staying = len(held) - len(jobs)
        free = min(request.wanted, self._quota(self._spec.limits.max_concurrent) - len(held))
        self._queue_promotions(free * len(self._idle_workers | {worker}), request.seconds_left)
        quota = self._limit_after_crashes(self._quota(self.demand(request.seconds_left)), held)
        quota = min(quota, staying + request.wanted)
        for trial in self._pending_for(worker):
            quota = self._limit_after_crashes(quota, [trial])
            if staying + len(jobs) >= quota or not queue.has_room:
                return
            jobs.append(queue.start_pending(trial, worker, request.in_memory))
        self._add_jobs(request, answer, quota - staying)

    def surplus(self, worker: str, seconds_left: float) -> list[OpenAttempt]:
        if not self._idle_workers - {worker}:
            return []
        return self._queue.held_by(worker)[self._quota(self.demand(seconds_left)) :]

    def on_crash(self, trials: Collection[int]) -> None:
        """Retry each trial in a pack of half the size, until the one that crashes is alone."""
        for trial in trials:
            self._crash_limits[trial, self._search.underway.get(trial)] = max(len(trials) // 2, 1)

    def _quota(self, demand: float) -> int:
        """Divide `demand` trials equally among the workers, so that none goes without."""
        workers = len(self._queue.workers) or 1
        quota = min(math.ceil(demand / workers), self._largest_pack)
        if self._waits_for_sampler:
            trials = self._spec.limits.trials or self._search.opened
            quota = min(quota, trials // _SAMPLER_ROUNDS // workers)
        return max(quota, 1)

    def _limit_after_crashes(self, quota: int, trials: Iterable[int]) -> int:
        """Lower the quota of a pack that holds these trials, if any of them was in a crash."""
        limits, stop_steps = self._crash_limits, self._search.underway
        return min([quota, *(limits.get((t, stop_steps.get(t)), quota) for t in trials)])

    def _queue_promotions(self, count: int, seconds_left: float) -> None:
        """Queue promotions until `count` trials wait, so that the packs can divide them."""
        while len(self._queue.pending) < count:
            decision = self._search.decide(seconds_left)
            if self._search.status.fault or not isinstance(decision, Promoted | Stopped):
                return
            self._queue.carry_out(decision)

    def _pending_for(self, worker: str) -> list[int]:
        """List the waiting trials, with those that another worker may have in memory last."""
        others = self._queue.workers.keys() - {worker}
        return sorted(
            self._queue.pending_for(worker), key=lambda t: self._last_workers.get(t) in others
        )
