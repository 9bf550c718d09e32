"""The line to the service of a worker that trains many jobs at once."""

import threading
import time
import traceback
from collections import deque
from concurrent.futures import ThreadPoolExecutor

from rungway.common import size_limits
from rungway.common.protocol import Job, SyncAnswer
from rungway.trainers.worker.member_job import MemberJob
from rungway.trainers.worker.retrying_client import abort
from rungway.trainers.worker.sync_client import SyncClient

_REPORT_SECONDS = 0.25
_ROWS_A_SECOND = 128  # Each call rewrites a row for every job, so a wide pack calls less often.
_SAMPLER_SECONDS = 0.001
_REPORTS_PER_CALL = 20_000
_OUTPUT_PER_CALL = 2 * size_limits.MIB
_LONGEST_BACKLOG = 1000


class PackChannel:
    """One thread writes the checkpoints and another calls, so that training waits for neither."""

    def __init__(self, caller: SyncClient, first: Job, size: int) -> None:
        self.size = size
        """The most jobs to hold."""
        self.caller = caller
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoints")
        self._seats = {first["trial"]: MemberJob(first, caller, self._writer)}
        self._arrivals = deque(self._seats.values())
        self._errands: deque[threading.Event] = deque()  # each is set once a call has seen to it
        self._wake = threading.Event()
        self._answered = threading.Condition()
        self._is_over = False
        self._thread = threading.Thread(target=self._keep_in_touch, daemon=True)
        self._thread.start()

    def arrivals(self) -> list[MemberJob]:
        return [self._arrivals.popleft() for _ in range(len(self._arrivals))]

    def exchange(self, patience: float) -> None:
        """Hand in what has ended and get new jobs, once the checkpoints so far are written."""
        done = threading.Event()

        def ask() -> None:
            self._errands.append(done)
            self._wake.set()

        self._writer.submit(ask)
        done.wait(patience)

    def wait_for_jobs(self) -> bool:
        """False once none will come, and the service has heard of all the others."""
        with self._answered:
            self._answered.wait_for(lambda: self._arrivals or self._is_over)
        if self._is_over:
            self._thread.join()
            self._writer.shutdown()
        return not self._is_over

    def keep_up(self, seat: MemberJob) -> None:
        """While the service is away, reports must not pile up without end."""
        with self._answered:
            self._answered.wait_for(lambda: seat.backlog < _LONGEST_BACKLOG or seat.order == "drop")

    def _keep_in_touch(self) -> None:
        try:
            while not self._is_over:
                if self._seats:  # With none, the service holds the call open.
                    self._wake.wait(min(max(len(self._seats) / _ROWS_A_SECOND, _REPORT_SECONDS), 1))
                self._wake.clear()
                self._call_if_due()
        except BaseException:
            abort(traceback.format_exc())

    def _call_if_due(self) -> None:
        errands = [self._errands.popleft() for _ in range(len(self._errands))]
        has_news = any(seat.has_news for seat in self._seats.values())
        if (
            errands
            or has_news
            or not self._seats
            or self.caller.silence > self.caller.quiet_seconds
        ):
            delay = _SAMPLER_SECONDS
            while (answer := self._call()).get("has_more"):
                delay = _SAMPLER_SECONDS if answer["jobs"] else min(2 * delay, _REPORT_SECONDS)
                time.sleep(delay)
        for errand in errands:
            errand.set()

    def _call(self) -> SyncAnswer:
        held, updates = max(len(self._seats), 1), []
        for trial, seat in list(self._seats.items()):
            updates.append(seat.take_update(_REPORTS_PER_CALL // held, _OUTPUT_PER_CALL // held))
            if "ending" in updates[-1]:
                self._seats.pop(trial).order = "drop"
        answer = self.caller.sync(updates, max(self.size - len(self._seats), 0), is_pack=True)
        for order in answer["orders"]:
            if ordered := self._seats.get(order["trial"]):
                ordered.order = order["action"]
                if order["action"] == "drop":
                    del self._seats[order["trial"]]
        with self._answered:
            for job in answer["jobs"]:
                self._seats[job["trial"]] = MemberJob(job, self.caller, self._writer)
                self._arrivals.append(self._seats[job["trial"]])
            self.caller.retired |= answer["retire"]
            self._is_over = not self._seats and (self.caller.retired or not self.size)
            self._answered.notify_all()
        return answer
