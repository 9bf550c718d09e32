"""The channel to the service for a worker that trains many jobs at once."""

import math
import threading
import time
import traceback
from collections import deque
from concurrent.futures import ThreadPoolExecutor

from rungway.common import size_limits
from rungway.common.protocol import Job, SyncAnswer
from rungway.trainers.channel.retrying_client import abort
from rungway.trainers.channel.sync_client import SyncClient
from rungway.trainers.packs.member_job import MemberJob
from rungway.trainers.packs.sizing import RoundTimes

_REPORT_SECONDS = 0.25
_ROWS_A_SECOND = 128  # Each call rewrites a row for every job, so a large pack calls less often.
_SAMPLER_SECONDS = 0.001
_REPORTS_PER_CALL = 20_000
_OUTPUT_PER_CALL = 2 * size_limits.MIB
_LONGEST_BACKLOG = 1000


class PackChannel:
    """Runs the protocol for all the jobs of a pack.

    One thread writes the checkpoints and another calls the service, so training waits for neither.
    """

    def __init__(self, client: SyncClient, first: Job, size: int, times: RoundTimes | None) -> None:
        """`times` is given under a time limit."""
        self.times = times
        self._deadline = math.inf
        self.size = size
        """The most jobs to hold."""
        self.client = client
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="checkpoints")
        self._member_jobs = {first["trial"]: MemberJob(first, client, self._writer)}
        self._arrivals = deque(self._member_jobs.values())
        self._requests: deque[threading.Event] = deque()  # each is set once a call has served it
        self._wake = threading.Event()
        self._answered = threading.Condition()
        self._is_over = False
        self._thread = threading.Thread(target=self._sync_loop, daemon=True)
        self._thread.start()

    def arrivals(self) -> list[MemberJob]:
        return [self._arrivals.popleft() for _ in range(len(self._arrivals))]

    def exchange(self, timeout: float) -> None:
        """Send the ended jobs and ask for new ones, once the pending checkpoints are written."""
        done = threading.Event()

        def ask() -> None:
            self._requests.append(done)
            self._wake.set()

        self._writer.submit(ask)
        done.wait(timeout)

    def wait_for_jobs(self) -> bool:
        """Wait for new jobs.

        Returns False once none will come and the service has received all the results.
        """
        with self._answered:
            self._answered.wait_for(lambda: self._arrivals or self._is_over)
        if self._is_over:
            self._thread.join()
            self._writer.shutdown()
        return not self._is_over

    def wait_for_backlog(self, member_job: MemberJob) -> None:
        """Wait while a job has too many unsent reports, so an outage cannot fill the memory."""
        with self._answered:
            self._answered.wait_for(
                lambda: member_job.backlog < _LONGEST_BACKLOG or member_job.order == "drop"
            )

    def _sync_loop(self) -> None:
        try:
            while not self._is_over:
                if self._member_jobs:  # With no jobs, the service holds the call open instead.
                    self._wake.wait(
                        min(max(len(self._member_jobs) / _ROWS_A_SECOND, _REPORT_SECONDS), 1)
                    )
                self._wake.clear()
                self._call_if_due()
        except BaseException:
            abort(traceback.format_exc())

    def _call_if_due(self) -> None:
        requests = [self._requests.popleft() for _ in range(len(self._requests))]
        has_updates = any(member_job.has_updates for member_job in self._member_jobs.values())
        if (
            requests
            or has_updates
            or not self._member_jobs
            or self.client.seconds_since_call > self.client.quiet_seconds
        ):
            delay = _SAMPLER_SECONDS
            while (answer := self._call()).get("has_more"):
                delay = _SAMPLER_SECONDS if answer["jobs"] else min(2 * delay, _REPORT_SECONDS)
                time.sleep(delay)
        for request in requests:
            request.set()

    def _call(self) -> SyncAnswer:
        held, updates = max(len(self._member_jobs), 1), []
        for trial, member_job in list(self._member_jobs.items()):
            updates.append(
                member_job.take_update(_REPORTS_PER_CALL // held, _OUTPUT_PER_CALL // held)
            )
            if "ending" in updates[-1]:
                self._member_jobs.pop(trial).order = "drop"
        size = self.size
        if self.times and self._deadline < math.inf:
            size = int(min(size, self.times.size_within(self._deadline - time.monotonic())))
        answer = self.client.sync(updates, max(size - len(self._member_jobs), 0), is_pack=True)
        if "seconds_left" in answer:
            self._deadline = time.monotonic() + answer["seconds_left"]
        for order in answer["orders"]:
            if ordered := self._member_jobs.get(order["trial"]):
                ordered.order = order["action"]
                if order["action"] == "drop":
                    del self._member_jobs[order["trial"]]
        with self._answered:
            for job in answer["jobs"]:
                self._member_jobs[job["trial"]] = MemberJob(job, self.client, self._writer)
                self._arrivals.append(self._member_jobs[job["trial"]])
            self.client.retired |= answer["retire"]
            self._is_over = not self._member_jobs and (self.client.retired or not self.size)
            self._answered.notify_all()
        return answer
