"""The job channel: a worker gets its jobs and sends its reports through it."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from rungway.common import size_limits
from rungway.common.protocol import (
    Action,
    Ending,
    Job,
    LateNotes,
    Launch,
    Report,
    SyncAnswer,
    Update,
)
from rungway.common.storage import Storage
from rungway.common.usage import sum_usage
from rungway.trainers.channel.batch_size import JobBatchSize
from rungway.trainers.channel.outage_retry import OutageRetry
from rungway.trainers.channel.retrying_client import abort
from rungway.trainers.channel.sync_client import SyncClient, not_started
from rungway.trainers.checkpoints.background import BackgroundWriter
from rungway.trainers.common.spec import WorkerSpec
from rungway.trainers.process.meter import Meter
from rungway.wire import Usage

_REPORT_SECONDS = 0.1
_SLOW_BATCH_SECONDS = 0.25
_SAMPLER_SECONDS = 0.005
_REPORTS_PER_CALL = 1000


class JobChannel:
    """Runs the protocol for one job at a time. A background thread sends reports and heartbeats."""

    def __init__(
        self, launch: Launch, storage: Storage, outage_retry: OutageRetry, meter: Meter
    ) -> None:
        self.on_step: Callable[[int], None] = lambda step: None
        """Called with each step that begins."""
        self.order: Action | None = None
        spec = WorkerSpec.of(launch["spec"])
        self.client = SyncClient(launch, spec, storage, meter)
        self.writer = BackgroundWriter(
            lambda error: abort(f"a checkpoint could not be written: {error!r}")
        )
        self._saving: Update | None = None  # an ended job whose checkpoint is being written
        self._one_job_only = spec.resources.fresh_process
        self._call_lock = threading.RLock()
        self._reports: deque[Report] = deque()
        self._job: Job | None = None
        self._upcoming: deque[Job] = deque()
        self._ended: list[Update] = []  # not yet sent to the service
        self._batch_size = JobBatchSize()
        self._outage_retry = outage_retry
        self._began_at = time.monotonic()
        self._used: Usage = {}
        self._used_outside_steps: Usage = {}
        self._usage_lock = threading.Lock()
        threading.Thread(target=self._sync_loop, daemon=True).start()

    def give_up(self, error: str) -> None:
        """Tell the service that the trial's code cannot be loaded."""
        with self._call_lock:
            text = self.client.sanitize(self.client.output.take(final=True) + error)
            self.client.sync([], wanted=0, broken=text)

    def leave(self, warning: str) -> None:
        """Give back the jobs that have not begun, and say why this worker takes no more."""
        self.writer.wait()
        with self._call_lock:
            self._upcoming.extendleft([self._job] if self._job else [])
            self._job, self.client.retired = None, True
            if (updates := self._take_finished()) or warning:
                self.client.sync(updates, wanted=0, warning=self.client.sanitize(warning))

    def wait_for_job(self) -> Job | None:
        """Wait for the next job. Returns None once the worker is no longer needed."""
        while not self.client.retired and self._job is None:
            with self._call_lock:
                self._accept(self.client.sync([], wanted=1))
                self._begin_next()
        return self._job

    def report(self, report: Report) -> None:
        self.client.mask(report)
        if self.client.meters_steps:
            report["usage"] = _subtract(self._usage(), self._used_outside_steps)
        self._reports.append(report)
        self.on_step(report["step"] + 1)
        if len(self._reports) >= _REPORTS_PER_CALL:
            self.writer.wait()
            with self._call_lock:
                self._send_updates()

    def end(self, last: Report | None, ending: Ending, *, more: bool = True) -> Job | None:
        """End the running job and return the next. Without `more`, the worker retires."""
        if ending["outcome"] == "failed" and self._outage_retry.wait_for_room():
            last, ending = None, Ending(outcome="interrupted")  # The full disk is the likely cause.
        self.client.mask(ending)
        if last:
            self.client.mask(last)
        more &= not self._one_job_only
        saved = last.get("checkpoint") if last else None
        if not self.writer.has_started(saved):
            self.writer.wait()
        with self._call_lock:
            while len(self._reports) > _REPORTS_PER_CALL // 2 or self._saving:
                self._send_updates()
            update = self._update(final=True)
            if last and self.client.meters_steps:
                last["usage"] = _subtract(update["usage"], self._used_outside_steps)
            update["reports"] += [last] if last else []
            update["ending"] = ending
            ending["seconds"] = time.monotonic() - self._began_at
            if saved and self.writer.has_started(saved):
                is_over = ending["outcome"] == "completed"
                can_resume = ending["outcome"] == "reached" and saved.get("is_resumable", True)
                if self._overlap(update, more and (is_over or can_resume)):
                    return self._begin_next()
            self._ended.append(update)
            # A trial that has no checkpoint needs its verdict now, to continue in place.
            can_wait = ending["outcome"] != "reached" or (last is not None and "checkpoint" in last)
            can_wait &= _is_small(update)
            self._batch_size.note(ending["seconds"] if can_wait else math.inf)
            if not (self._upcoming and more and can_wait and ending["outcome"] != "interrupted"):
                wanted = self._batch_size.next_batch() if more else 0
                self._accept(
                    self.client.sync(self._take_finished(), wanted), in_memory=update["trial"]
                )
            self.client.retired |= not more
            return self._begin_next()

    def _overlap(self, update: Update, wants_job: bool) -> bool:
        """Wait until an ended job's checkpoint is written, or return True once there is a next job.

        The first question comes however quick the writing is, so that timing steers no search.
        """
        self._batch_size.note(math.inf)
        wanted = int(wants_job)
        while True:
            updates = [*self._take_finished(), _without_its_end(update)]
            answer = self.client.sync(updates, wanted, is_saving=True)
            if answer["jobs"]:
                update["ending"]["is_unloaded"], self._saving = True, update
                self._accept(answer)
                return True
            if answer.get("has_more"):
                time.sleep(_SAMPLER_SECONDS)
            elif self.writer.wait(self.client.quiet_seconds):
                return False

    def add_to_ended(self, late: LateNotes, warning: str) -> None:
        """Send what a trial has noted after its job had ended."""
        late["notes"] = self.client.redact(late["notes"])
        self.writer.wait()
        with self._call_lock:
            self._send_updates(late_notes=late, warning=warning)

    def fail_job(self, trial: int, ending: Ending) -> bool:
        """End this trial's job from another thread, if it is still running, and take no other."""
        self._call_lock.acquire()
        if self._job is None or self._job["trial"] != trial:
            self._call_lock.release()
            return False
        # The lock stays held, so that the training thread can send nothing more.
        self.end(None, ending, more=False)
        return True

    @contextlib.contextmanager
    def outside_steps(self) -> Iterator[None]:
        """Leave what the block uses out of the steps' usage. It still counts for the job."""
        trained = _subtract(self._usage(), self._used_outside_steps)
        yield
        self._used_outside_steps = _subtract(self._usage(), trained)

    @contextlib.contextmanager
    def lend_client(self) -> Iterator[SyncClient]:
        """Lend the client to a pack, which takes over the next job and ends it."""
        self.writer.wait()
        with self._call_lock:
            if self._upcoming or self._ended or self._saving:
                self._send_updates()
            self._job = None
            self.client.meter.add_usage({}, overhead=self._usage()["cpu_seconds"])
            yield self.client
            self.client.meter.idle()

    def _accept(self, answer: SyncAnswer, in_memory: int | None = None) -> None:
        self._upcoming.extend(sorted(answer["jobs"], key=lambda job: job["trial"] != in_memory))
        self.client.retired |= answer["retire"]

    def _begin_next(self) -> Job | None:
        self._job = self._upcoming.popleft() if self._upcoming else None
        self._began_at, self.order = time.monotonic(), None
        self._used, self._used_outside_steps = {}, {}
        self.on_step(self._job["start_step"] + 1 if self._job else 0)
        if self._job:
            self.client.meter.begin(self._job["trial"])
        else:
            self.client.meter.idle()
        return self._job

    def _usage(self) -> Usage:
        with self._usage_lock:
            self._used = sum_usage(self._used, self.client.meter.take_usage())
            return self._used | {"seconds": time.monotonic() - self._began_at}

    def _sync_loop(self) -> None:
        while True:
            time.sleep(_REPORT_SECONDS)
            with self._call_lock:
                if self._upcoming or self._ended or self._saving:
                    interval = _SLOW_BATCH_SECONDS
                else:
                    interval = _REPORT_SECONDS / 2 if self._reports else self.client.quiet_seconds
                if self.client.seconds_since_call >= interval:
                    self._send_updates()

    def _send_updates(self, **more: Any) -> None:
        running = [self._update(final=False)] if self._job else []
        answer = self.client.sync(self._take_finished() + running, wanted=0, **more)
        trial = self._job and self._job["trial"]
        self.order = next((o["action"] for o in answer["orders"] if o["trial"] == trial), None)

    def _take_finished(self) -> list[Update]:
        """Take the updates of the ended jobs, and give back those that have not begun."""
        updates = self._ended + [not_started(job) for job in self._upcoming]
        self._ended = []
        self._upcoming.clear()
        if (saving := self._saving) and self.writer.is_writing(saving["reports"][-1]["checkpoint"]):
            updates.append(_without_its_end(saving))
        elif saving:
            updates.append(saving)
            self._saving = None
        return updates

    def _update(self, final: bool) -> Update:
        assert self._job
        reports: list[Report] = []
        for _ in range(min(len(self._reports), _REPORTS_PER_CALL)):
            # A report waits for its checkpoint, and so do all that follow it.
            if self.writer.is_writing(self._reports[0].get("checkpoint")):
                break
            reports.append(self._reports.popleft())
        # Only the newest value of a note counts, and a thousand copies could overfill a call.
        if notes := {k: v for report in reports for k, v in report.pop("notes", {}).items()}:
            reports[-1]["notes"] = notes
        return Update(
            trial=self._job["trial"],
            attempt=self._job["attempt"],
            reports=reports,
            output=self.client.output.take(final),
            usage=self._usage(),
        )


def _without_its_end(update: Update) -> Update:
    """Take out of an ended job's update all that need not wait for its last checkpoint."""
    *earlier, last = update["reports"]
    output, update["output"], update["reports"] = update["output"], "", [last]
    return Update(trial=update["trial"], attempt=update["attempt"], reports=earlier, output=output)


def _subtract(whole: Usage, part: Usage) -> Usage:
    return {
        name: amount if name.startswith("peak_") else max(amount - part.get(name, 0), 0)
        for name, amount in whole.items()
    }


def _is_small(update: Update) -> bool:
    """Whether a whole batch of such updates would fit in one call."""
    return len(update["output"]) < 64 * size_limits.KIB and len(update["reports"]) < 50
