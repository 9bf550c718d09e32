"""A worker's line to the service."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator

from rungway.common import size_limits
from rungway.common.protocol import Action, Ending, Job, Launch, Report, SyncAnswer, Update
from rungway.common.storage import Storage
from rungway.common.usage import combined
from rungway.trainers.worker.batch_size import JobBatchSize
from rungway.trainers.worker.meter import Meter
from rungway.trainers.worker.outage_retry import OutageRetry
from rungway.trainers.worker.sync_client import SyncClient, unbegun
from rungway.wire import Usage

_REPORT_SECONDS = 0.1
_SLOW_BATCH_SECONDS = 0.25
_REPORTS_PER_CALL = 1000


class JobChannel:
    """For one job at a time."""

    def __init__(
        self, launch: Launch, storage: Storage, patience: OutageRetry, meter: Meter
    ) -> None:
        self.on_step: Callable[[int], None] = lambda step: None
        """Called with each step that begins."""
        self.order: Action | None = None
        self.caller = SyncClient(launch, storage, meter)
        self._one_job_only = launch["spec"]["resources"]["fresh_process"]
        self._calling = threading.RLock()
        self._reports: deque[Report] = deque()
        self._job: Job | None = None
        self._upcoming: deque[Job] = deque()
        self._ended: list[Update] = []  # not yet told to the service
        self._pace = JobBatchSize()
        self._patience = patience
        self._began_at = time.monotonic()
        self._used: Usage = {}
        self._aside: Usage = {}
        self._metering = threading.Lock()
        threading.Thread(target=self._keep_in_touch, daemon=True).start()

    def give_up(self, error: str) -> None:
        """Say that the trial's code cannot be loaded."""
        with self._calling:
            text = self.caller.presentable(self.caller.output.take(final=True) + error)
            self.caller.sync([], wanted=0, broken=text)

    def leave(self, warning: str) -> None:
        """Give back the jobs that have not begun, and say why this worker takes no more."""
        with self._calling:
            self._upcoming.extendleft([self._job] if self._job else [])
            self._job, self.caller.retired = None, True
            if (unbegun_jobs := self._settled()) or warning:
                self.caller.sync(unbegun_jobs, wanted=0, warning=self.caller.presentable(warning))

    def wait_for_job(self) -> Job | None:
        """None once the worker is no longer needed."""
        while not self.caller.retired and self._job is None:
            with self._calling:
                self._accept(self.caller.sync([], wanted=1))
                self._begin_next()
        return self._job

    def report(self, report: Report) -> None:
        self.caller.mask(report)
        if self.caller.meters_steps:
            report["usage"] = _less(self._usage(), self._aside)
        self._reports.append(report)
        self.on_step(report["step"] + 1)
        if len(self._reports) >= _REPORTS_PER_CALL:
            with self._calling:
                self._send_news()

    def end(self, last: Report | None, ending: Ending, *, more: bool = True) -> Job | None:
        if ending["outcome"] == "failed" and self._patience.wait_for_room():
            last, ending = None, Ending(outcome="interrupted")  # The full disk is the likely cause.
        self.caller.mask(ending)
        if last:
            self.caller.mask(last)
        more &= not self._one_job_only
        with self._calling:
            while len(self._reports) > _REPORTS_PER_CALL // 2:
                self._send_news()
            update = self._update(final=True)
            if last and self.caller.meters_steps:
                last["usage"] = _less(update["usage"], self._aside)
            update["reports"] += [last] if last else []
            update["ending"] = ending
            ending["seconds"] = time.monotonic() - self._began_at
            self._ended.append(update)
            # A trial that could not save must hear its verdict now, to go on in place.
            can_wait = ending["outcome"] != "reached" or (last is not None and "checkpoint" in last)
            can_wait &= _is_small(update)
            self._pace.note(ending["seconds"] if can_wait else math.inf)
            if not (self._upcoming and more and can_wait and ending["outcome"] != "interrupted"):
                wanted = self._pace.next_batch() if more else 0
                self._accept(self.caller.sync(self._settled(), wanted), in_memory=update["trial"])
            self.caller.retired |= not more
            return self._begin_next()

    def fail_job(self, trial: int, ending: Ending) -> bool:
        """From another thread: end this trial's job, if it is still running, and take no other."""
        self._calling.acquire()
        if self._job is None or self._job["trial"] != trial:
            self._calling.release()
            return False
        # The lock stays held, so that the training thread can say nothing more.
        self.end(None, ending, more=False)
        return True

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """What is used in here is left out of the readings of the job's steps."""
        trained = _less(self._usage(), self._aside)
        yield
        self._aside = _less(self._usage(), trained)

    @contextlib.contextmanager
    def lent(self) -> Iterator[SyncClient]:
        """For a pack, which takes over the job that is about to begin, and ends it."""
        with self._calling:
            if self._upcoming or self._ended:
                self._send_news()
            self._job = None
            self.caller.meter.hear({}, overhead=self._usage()["cpu_seconds"])
            yield self.caller
            self.caller.meter.rest()

    def _accept(self, answer: SyncAnswer, in_memory: int | None = None) -> None:
        self._upcoming.extend(sorted(answer["jobs"], key=lambda job: job["trial"] != in_memory))
        self.caller.retired |= answer["retire"]

    def _begin_next(self) -> Job | None:
        self._job = self._upcoming.popleft() if self._upcoming else None
        self._began_at, self.order = time.monotonic(), None
        self._used, self._aside = {}, {}
        self.on_step(self._job["start_step"] + 1 if self._job else 0)
        (self.caller.meter.begin if self._job else self.caller.meter.rest)()
        return self._job

    def _usage(self) -> Usage:
        with self._metering:
            self._used = combined(self._used, self.caller.meter.lap())
            return self._used | {"seconds": time.monotonic() - self._began_at}

    def _keep_in_touch(self) -> None:
        while True:
            time.sleep(_REPORT_SECONDS)
            with self._calling:
                if self._upcoming or self._ended:
                    patience = _SLOW_BATCH_SECONDS
                else:
                    patience = _REPORT_SECONDS / 2 if self._reports else self.caller.quiet_seconds
                if self.caller.silence >= patience:
                    self._send_news()

    def _send_news(self) -> None:
        running = [self._update(final=False)] if self._job else []
        answer = self.caller.sync(self._settled() + running, wanted=0)
        self.order = next((order["action"] for order in answer["orders"]), None)

    def _settled(self) -> list[Update]:
        """The jobs that have ended, and those not yet begun, which go back for other workers."""
        updates = self._ended + [unbegun(job) for job in self._upcoming]
        self._ended = []
        self._upcoming.clear()
        return updates

    def _update(self, final: bool) -> Update:
        assert self._job
        count = min(len(self._reports), _REPORTS_PER_CALL)
        reports = [self._reports.popleft() for _ in range(count)]
        # Only the newest value of a note counts, and a thousand of them could overfill a call.
        if notes := {k: v for report in reports for k, v in report.pop("notes", {}).items()}:
            reports[-1]["notes"] = notes
        return Update(
            trial=self._job["trial"],
            attempt=self._job["attempt"],
            reports=reports,
            output=self.caller.output.take(final),
            usage=self._usage(),
        )


def _less(whole: Usage, part: Usage) -> Usage:
    return {
        name: amount if name.startswith("peak_") else max(amount - part.get(name, 0), 0)
        for name, amount in whole.items()
    }


def _is_small(update: Update) -> bool:
    """Small enough that a whole batch of them fits in one call."""
    return len(update["output"]) < 64 * size_limits.KIB and len(update["reports"]) < 50
