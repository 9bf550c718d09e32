"""Assigns jobs one at a time, or in batches that a worker trains one after another."""

from rungway.common.protocol import SyncAnswer
from rungway.service.engine.assigners.base import JobAssigner, JobRequest


class BatchAssigner(JobAssigner):
    """Any worker can take any job, so a trial is opened only when a worker asks for one."""

    def _fill(self, request: JobRequest, answer: SyncAnswer) -> None:
        count = min(request.wanted, 1)
        if request.is_pack:  # It was formed before a change of the spec ruled packs out.
            count -= len(self._queue.held_by(request.worker)) - len(answer["jobs"])
        elif self._allows_batches and not self._queue.pending:
            count = request.wanted
        self._add_jobs(request, answer, count)

    def _overlaps_saving(self, worker: str) -> bool:
        stops = [self._search.underway[held.row.trial] for held in self._queue.held_by(worker)]
        # A verdict on arrival may let the trial continue in place, which saves more.
        awaits_verdict = self._search.status.decides_on_arrival and stops != [self._spec.max_steps]
        return not (awaits_verdict or self._spec.limits.trial_time)

    @property
    def _allows_batches(self) -> bool:
        # A batch's size depends on timing, which must not steer a search on one worker.
        limits = self._spec.limits
        if len(self._queue.workers) < 2 or limits.concurrent or limits.trial_time:
            return False
        return not self._search.status.decides_on_arrival

    def look_for_work(self, seconds_left: float) -> bool:
        queue = self._queue
        if not queue.has_none_ready:
            self.has_work = queue.has_room
        elif decision := self._runner.next_decision(seconds_left):
            self.has_work = queue.has_room and decision != "sampling"
        else:
            self.has_work = False
            return bool(queue.running or queue.pending)
        return True

    def startable_jobs(self, seconds_left: float) -> float:
        pending = len(self._queue.pending)
        has_promotion = self.has_work and not pending
        return pending + max(self._search.room_for_trials(seconds_left), int(has_promotion))
