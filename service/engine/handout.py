"""Which jobs a worker gets in one call: a single one, a batch, or its pack's share."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rungway.common.protocol import Job, SyncAnswer
from rungway.service.engine.attempt import Attempt
from rungway.service.engine.dispatch import Dispatch, SamplerFailed
from rungway.service.store.rows import WorkerRow
from rungway.spec.experiment import Spec


@dataclass
class Handout:
    _spec: Spec
    _dispatch: Dispatch
    _workers: Mapping[str, WorkerRow]
    _idle: set[str]
    _seconds_left: float
    _demand: Callable[[], int]

    def fill(
        self, answer: SyncAnswer, worker: str, wanted: int, in_memory: set[int], is_pack: bool
    ) -> None:
        dispatch, jobs = self._dispatch, answer["jobs"]
        # A trial that was promoted on arrival goes on where it is, even on a retiring worker.
        jobs += [
            dispatch.requeued_job(trial, worker, in_memory)
            for trial in in_memory
            if trial in dispatch.queue
        ]
        # `settle` meets a sampler's failure again, and ends the experiment.
        with contextlib.suppress(SamplerFailed):
            if is_pack:
                self._fill_pack(answer, worker, wanted, in_memory)
            else:
                is_batch = self._allows_batches and not dispatch.queue
                self._add_jobs(jobs, worker, wanted if is_batch else min(wanted, 1), in_memory)
        if jobs and dispatch.seating.allows_packs and self._workers[worker].ranks == 1:
            room = dispatch.seating.room(self._share, (job["trial"] for job in jobs))
            for job in jobs:
                job["room"] = room

    def _add_jobs(self, jobs: list[Job], worker: str, wanted: int, in_memory: set[int]) -> bool:
        """Says whether it stopped for want of a job."""
        while len(jobs) < wanted and self._dispatch.has_room:
            if (job := self._dispatch.next_job(worker, self._seconds_left, in_memory)) is None:
                return True
            jobs.append(job)
        return False

    @property
    def _share(self) -> int:
        dispatch = self._dispatch
        return dispatch.seating.share(
            self._demand(), len(self._workers) or 1, dispatch.search.opened
        )

    def _fill_pack(self, answer: SyncAnswer, worker: str, wanted: int, in_memory: set[int]) -> None:
        dispatch, seating, jobs = self._dispatch, self._dispatch.seating, answer["jobs"]
        for trial in in_memory:
            seating.park(trial, worker)
        held = [attempt.row.trial for attempt in dispatch.held_by(worker)]
        staying = len(held) - len(jobs)
        most = seating.share(
            self._spec.limits.most_at_once, len(self._workers), dispatch.search.opened
        )
        takers = len(self._idle | {worker})
        dispatch.queue_promotions(min(wanted, most - len(held)) * takers, self._seconds_left)
        room = min(seating.room(self._share, held), staying + wanted)
        for trial in seating.in_turn(dispatch.queue, worker, self._workers):
            room = seating.room(room, [trial])
            if staying + len(jobs) >= room or not self._dispatch.has_room:
                return
            jobs.append(dispatch.requeued_job(trial, worker, in_memory))
        if self._add_jobs(jobs, worker, room - staying, in_memory):
            answer["has_more"] = dispatch.next_decision(self._seconds_left) is not None

    def surplus(self, worker: str) -> list[Attempt]:
        """What a pack should give up for a worker that has nothing to do."""
        if not (self._idle - {worker} and self._dispatch.seating.allows_packs):
            return []
        return self._dispatch.held_by(worker)[self._share :]

    @property
    def _allows_batches(self) -> bool:
        """A batch's size depends on timing, which must not steer a search on one worker."""
        limits = self._spec.limits
        if len(self._workers) < 2 or limits.concurrent or limits.trial_time or self._spec.apply:
            return False
        return not self._dispatch.search.tally.decides_on_arrival
