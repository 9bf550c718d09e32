"""A worker's numbered `sync` calls to the service, and masking the text in them."""

import os
import time
from typing import Any

from rungway.common import size_limits
from rungway.common.protocol import Ending, Job, Launch, Report, SyncAnswer, SyncRequest, Update
from rungway.common.storage import Storage
from rungway.trainers.channel.outage_retry import OutageRetry
from rungway.trainers.channel.retrying_client import RetryingClient, abort
from rungway.trainers.common.spec import WorkerSpec
from rungway.trainers.process.environment import Redactor
from rungway.trainers.process.meter import Meter
from rungway.trainers.process.output import Output
from rungway.trainers.process.packages import package_versions

# This is also how long a pause takes to arrive. A large cluster asks for a longer interval.
_HEARTBEAT_SECONDS = 0.5


class SyncClient:
    """Makes a worker's `sync` calls, one at a time, and repeats each until it is answered."""

    def __init__(self, launch: Launch, spec: WorkerSpec, storage: Storage, meter: Meter) -> None:
        self.meter = meter
        self.meters_steps = bool(spec.usage_metrics)
        self.retired = False
        self.quiet_seconds = _HEARTBEAT_SECONDS
        self.packing: str | None = None
        """The packing status, which the next call sends if it has changed."""
        self._redact = Redactor(spec.secrets, os.environ)
        self.output = Output(os.dup(1), self._redact)
        self._retrying_client = RetryingClient(launch)
        self._storage, self._outage_retry = storage, OutageRetry(launch)
        self._sequence = 0
        self._sent_packing: str | None = None
        self._called_at = time.monotonic()

    @property
    def seconds_since_call(self) -> float:
        return time.monotonic() - self._called_at

    def sanitize(self, error: str) -> str:
        # A file's name that is not UTF-8 brings in characters that strict JSON cannot hold.
        return (
            self._redact(error)
            .encode(errors="backslashreplace")
            .decode()[-size_limits.ERROR_LENGTH :]
        )

    def redact(self, notes: dict[str, Any]) -> Any:
        return self._redact.within(notes)

    def mask(self, message: Report | Ending) -> None:
        """Mask the secrets in a report or an ending, in place."""
        texts: Any = message
        for key in texts.keys() & {"error", "reason", "warning", "damage"}:
            texts[key] = self.sanitize(texts[key])
        if self._redact.secrets:
            for key in texts.keys() & {"warnings", "notes"}:
                texts[key] = self._redact.within(texts[key])

    def sync(self, updates: list[Update], wanted: int, **more: Any) -> SyncAnswer:
        try:
            with self._outage_retry.keeping_the_lease():
                self._storage.sync()  # The database must never name what could still be lost.
        except OSError as error:
            abort(f"a checkpoint could not be written: {error}")
        self._sequence += 1
        request = SyncRequest(sequence=self._sequence, updates=updates, wanted=wanted)
        if self._sequence == 1:
            request["packages"] = package_versions()
        # The service stores a call that ends a job, so repeating it does not count this twice.
        if any("ending" in update for update in updates) and (idle := self.meter.take_overhead()):
            request["overhead"] = idle
        if (packing := self.packing) and packing != self._sent_packing:
            request["packing"], self._sent_packing = self.sanitize(packing), packing
        answer: SyncAnswer = self._retrying_client.call("POST", "sync", {**request, **more})
        self._called_at = time.monotonic()
        self.quiet_seconds = max(
            answer.get("quiet_seconds", self.quiet_seconds), _HEARTBEAT_SECONDS
        )
        return answer


def not_started(job: Job) -> Update:
    """Return the update that gives a job back, for another worker."""
    ending = Ending(outcome="interrupted", seconds=0)
    return Update(trial=job["trial"], attempt=job["attempt"], reports=[], output="", ending=ending)
