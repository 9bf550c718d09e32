"""A worker's line to the service."""

import io
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Literal, NoReturn, TypeVar

from rungway import caps
from rungway.connection import Connection, Refused, Unreachable
from rungway.protocol import Ending, Job, Launch, Report, SyncAnswer, SyncRequest, Update
from rungway.trainers.worker.environment import Redactor
from rungway.trainers.worker.output import Output

_T = TypeVar("_T")

_BATCH_SECONDS = 0.1
_HEARTBEAT_SECONDS = 0.5  # also the longest that a pause takes to arrive
_BATCH_VALUES = 10_000
_BACKLOG_REPORTS = 5_000
_PATIENCE_SECONDS = 900


class Link:
    """One call is in flight at a time, and is repeated until it is answered."""

    def __init__(self, launch: Launch) -> None:
        self.order: Literal["pause", "drop"] | None = None
        self.retired = False
        self._connection = Connection(launch["url"], launch["token"], launch["lease_seconds"] + 5)
        self._path = f"/workers/{launch['worker']}"
        self._one_job_only = launch["spec"]["resources"]["fresh_process"]
        self._redact = Redactor(launch["spec"]["secrets"], os.environ)
        self._output = Output(os.dup(1), self._redact)
        self._calling = threading.Lock()
        self._reports: deque[Report] = deque()
        self._job: Job | None = None
        self._sequence = 0
        self._called_at = time.monotonic()
        threading.Thread(target=self._keep_in_touch, daemon=True).start()

    def fetch_code(self) -> bytes:
        def download() -> bytes:
            buffer = io.BytesIO()
            self._connection.download(f"{self._path}/code", buffer)
            return buffer.getvalue()

        with self._calling:
            return self._insist(download)

    def give_up(self, error: str) -> None:
        """Say that the trial's code cannot be loaded."""
        with self._calling:
            text = self._presentable(self._output.take(final=True) + error)
            self._sync([], wanted=0, broken=text)

    def wait_for_job(self) -> Job | None:
        """None once the worker is no longer needed."""
        while not self.retired and self._job is None:
            with self._calling:
                self._accept(self._sync([], wanted=1))
        return self._job

    def report(self, report: Report) -> None:
        self._reports.append(report)
        if len(self._reports) > _BACKLOG_REPORTS:
            with self._calling:
                self._send_news()

    def end(self, last: Report | None, ending: Ending, *, more: bool = True) -> Job | None:
        if "error" in ending:
            ending["error"] = self._presentable(ending["error"])
        with self._calling:
            update = self._update(final=True)
            while self._reports:
                self._sync([update], wanted=0)
                update = self._update(final=True)
            update["reports"] += [last] if last else []
            update["ending"] = ending
            more &= not self._one_job_only
            self._accept(self._sync([update], wanted=int(more)))
            self.retired |= not more
            return self._job

    def _presentable(self, error: str) -> str:
        # A file's name that is not UTF-8 brings in characters that strict JSON cannot hold.
        return self._redact(error).encode(errors="backslashreplace").decode()[-caps.ERROR_LENGTH :]

    def _accept(self, answer: SyncAnswer) -> None:
        self._job = next(iter(answer["jobs"]), None)
        self.order = None
        self.retired |= answer["retire"]

    def _keep_in_touch(self) -> None:
        while True:
            time.sleep(_BATCH_SECONDS)
            with self._calling:
                silence = time.monotonic() - self._called_at
                if silence >= (_BATCH_SECONDS / 2 if self._reports else _HEARTBEAT_SECONDS):
                    self._send_news()

    def _send_news(self) -> None:
        answer = self._sync([self._update(final=False)] if self._job else [], wanted=0)
        self.order = next((order["action"] for order in answer["orders"]), None)

    def _update(self, final: bool) -> Update:
        assert self._job
        reports: list[Report] = []
        values = 0
        while self._reports and values < _BATCH_VALUES:
            reports.append(self._reports.popleft())
            values += 1 + len(reports[-1]["metrics"])
        return Update(
            trial=self._job["trial"],
            attempt=self._job["attempt"],
            reports=reports,
            output=self._output.take(final),
        )

    def _sync(self, updates: list[Update], wanted: int, broken: str | None = None) -> SyncAnswer:
        self._sequence += 1
        request = SyncRequest(sequence=self._sequence, updates=updates, wanted=wanted)
        if broken is not None:
            request["broken"] = broken
        answer: SyncAnswer = self._insist(
            lambda: self._connection.call("POST", f"{self._path}/sync", request)
        )
        self._called_at = time.monotonic()
        return answer

    def _insist(self, call: Callable[[], _T]) -> _T:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        delay = 0.02
        while True:
            try:
                return call()
            except Refused as refusal:
                _abort(f"the service refused this worker: {refusal}")
            except Unreachable as error:
                if time.monotonic() > deadline:
                    _abort(str(error))
                time.sleep(delay)
                delay = min(2 * delay, 1)


def _abort(reason: str) -> NoReturn:
    # This may be a background thread, and the slot clears up what is left.
    print(reason, file=sys.stderr)
    os._exit(3)
