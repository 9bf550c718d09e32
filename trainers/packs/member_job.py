"""One job of a pack, with the reports that have not been sent yet."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import NamedTuple

from rungway.common.protocol import Action, Checkpoint, Ending, Job, Report, Update
from rungway.common.usage import sum_usage
from rungway.trainers.channel.sync_client import SyncClient
from rungway.trainers.kinds.loading import describe
from rungway.wire import Usage


class _Pending(NamedTuple):
    report: Report | None
    ending: Ending | None
    writing: "Future[Checkpoint] | None"


class MemberJob:
    """The channel of one pack member.

    The training thread fills it, and the thread that calls the service empties it.
    """

    def __init__(self, job: Job, client: SyncClient, writer: Executor) -> None:
        self.job = job
        self.order: Action | None = None
        self._used: Usage = {"seconds": 0.0}
        self._client = client
        self._writer = writer
        self._pending: deque[_Pending] = deque()
        self._output: deque[str] = deque()
        self._writing: Future[Checkpoint] | None = None

    def charge(self, share: Usage) -> None:
        """Add this job's share of what the worker has used."""
        self._used = sum_usage(self._used, share)

    @property
    def seconds(self) -> float:
        return self._used["seconds"]

    def write_later(self, write: Callable[[], Checkpoint]) -> None:
        """Write the next report's checkpoint in the background.

        That report, and all after it, are sent only once the checkpoint is written.
        """
        self._writing = self._writer.submit(write)

    def add_output(self, text: str) -> None:
        if text:
            self._output.append(text)

    def report(self, report: Report) -> None:
        self._add(report, None)

    def end(self, last: Report | None, ending: Ending, *, more: bool = True) -> None:
        self.add_output(self._client.output.take(final=True))
        ending["seconds"] = self.seconds
        self._add(last, ending)

    def _add(self, report: Report | None, ending: Ending | None) -> None:
        if report and self._client.meters_steps:
            report["usage"] = self._used
        self._pending.append(_Pending(report, ending, self._writing))
        self._writing = None

    @property
    def backlog(self) -> int:
        return len(self._pending)

    @property
    def has_updates(self) -> bool:
        return bool(self._pending or self._output)

    def take_update(self, most_reports: int, most_output: int) -> Update:
        update = Update(trial=self.job["trial"], attempt=self.job["attempt"], reports=[], output="")
        while self._pending and len(update["reports"]) < most_reports and "ending" not in update:
            report, ending, writing = self._pending[0]
            if writing and not writing.done():
                break
            self._pending.popleft()
            if writing and (error := writing.exception()):
                report = None
                ending = Ending(outcome="failed", error=describe(error), seconds=self.seconds)
            elif writing and report:
                report["checkpoint"] = writing.result()
            update["reports"] += [report] if report else []
            if ending:
                update["ending"] = ending
                self._client.mask(ending)
        output = "".join(self._output.popleft() for _ in range(len(self._output)))
        update["output"], update["usage"] = output[-most_output:], self._used
        return update
