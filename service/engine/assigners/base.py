"""The interface that decides which jobs a worker gets, and which workers an experiment needs."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import NamedTuple

from rungway.common.protocol import Job, SyncAnswer
from rungway.service.engine.attempt import OpenAttempt
from rungway.service.engine.job_queue import JobQueue
from rungway.service.engine.search_runner import SamplerFailed, SearchRunner
from rungway.spec.experiment import Spec
from rungway.spec.resources import AppliedParams


class JobRequest(NamedTuple):
    """A worker's request for jobs."""

    worker: str
    wanted: int
    in_memory: set[int]
    """The trials that have just reached a rung on it, and could continue there without loading."""
    is_pack: bool
    seconds_left: float
    is_saving: bool = False
    """Whether the worker still holds a job, whose last checkpoint it is writing."""


class WorkerNeeds(NamedTuple):
    """Which workers an experiment needs. If they are interchangeable, only their number counts."""

    are_interchangeable: bool = True
    in_use: Sequence[str] = ()
    """The workers that hold a trial, or that a waiting trial fits."""
    missing_setting: AppliedParams | None = None
    """The setting of the next worker to start."""


class JobAssigner(ABC):
    """Assigns one experiment's jobs to its workers. `make_assigner` chooses one from the spec.

    An assigner only steers where and when jobs run, so a restart may forget all that it knows.
    """

    def __init__(self, spec: Spec, runner: SearchRunner, queue: JobQueue) -> None:
        self.has_work = False
        """Whether a worker that asked now would get a job, as of the last `look_for_work`."""
        self._spec = spec
        self._runner = runner
        self._search = runner.search
        self._queue = queue

    def assign(self, request: JobRequest, answer: SyncAnswer) -> None:
        """Start jobs on the worker, and add them to the answer."""
        queue = self._queue
        if request.is_saving and not self._overlaps_saving(request.worker):
            return
        # A trial that was promoted on arrival goes on where it is, even on a retiring worker.
        for trial in request.in_memory:
            if trial in queue.pending:
                answer["jobs"].append(queue.start_pending(trial, request.worker, request.in_memory))
        # `look_for_work` meets a sampler's failure again, and that ends the experiment.
        with contextlib.suppress(SamplerFailed):
            self._fill(request, answer)

    def _overlaps_saving(self, worker: str) -> bool:
        """Whether a worker may begin its next job while it writes the checkpoint of its last."""
        return False

    @abstractmethod
    def _fill(self, request: JobRequest, answer: SyncAnswer) -> None:
        """Add the jobs that the worker is to get, beyond those that it continues."""

    @abstractmethod
    def look_for_work(self, seconds_left: float) -> bool:
        """Set `has_work`. Return whether any trial runs, waits, or may yet be opened."""

    @abstractmethod
    def startable_jobs(self, seconds_left: float) -> float:
        """Return how many more jobs could start now, given enough workers."""

    def demand(self, seconds_left: float) -> int:
        """Return how many jobs could be running now."""
        jobs = len(self._queue.running) + self.startable_jobs(seconds_left)
        return int(min(jobs, self._spec.limits.max_concurrent))

    def worker_needs(self, workers: Sequence[str], demand: int, is_running: bool) -> WorkerNeeds:
        """Say which of the `workers` that are not retiring it needs, and which kind it lacks."""
        return WorkerNeeds()

    def surplus(self, worker: str, seconds_left: float) -> list[OpenAttempt]:
        """Return the attempts that the worker should give up in favour of idle workers."""
        return []

    def on_crash(self, trials: Collection[int]) -> None:  # noqa: B027
        """Note that a worker has crashed while it held these trials."""

    def on_amended(self) -> None:  # noqa: B027
        """Bring the queue in line with a spec that has just been changed."""

    def _next_job(self, request: JobRequest) -> Job | None:
        return self._queue.start_next(request.worker, request.seconds_left, request.in_memory)

    def _add_jobs(self, request: JobRequest, answer: SyncAnswer, count: int) -> None:
        """Start jobs until the answer holds `count`, or no more can start."""
        jobs = answer["jobs"]
        while len(jobs) < count and self._queue.has_room:
            if (job := self._next_job(request)) is None:
                if request.is_pack or request.is_saving:
                    decision = self._runner.next_decision(request.seconds_left)
                    answer["has_more"] = decision is not None
                return
            jobs.append(job)
