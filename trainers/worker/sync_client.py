"""A worker's numbered calls to the service, and the text that goes into them."""

import os
import time
from typing import Any

from rungway.common import size_limits
from rungway.common.protocol import Ending, Job, Launch, Report, SyncAnswer, SyncRequest, Update
from rungway.common.storage import Storage
from rungway.common.usage import USAGE_METRICS, measured
from rungway.trainers.worker.environment import Redactor
from rungway.trainers.worker.meter import Meter
from rungway.trainers.worker.output import Output
from rungway.trainers.worker.retrying_client import RetryingClient, abort

# Also the time that a pause takes to arrive. A large cluster asks for more.
_HEARTBEAT_SECONDS = 0.5


class SyncClient:
    """One call is in flight at a time, and is repeated until it is answered."""

    def __init__(self, launch: Launch, storage: Storage, meter: Meter) -> None:
        self.meter = meter
        self.meters_steps = bool(measured(launch["spec"], USAGE_METRICS))
        self.retired = False
        self.quiet_seconds = _HEARTBEAT_SECONDS
        self.packing: str | None = None
        """Goes with the next call."""
        self._redact = Redactor(launch["spec"]["secrets"], os.environ)
        self.output = Output(os.dup(1), self._redact)
        self._line = RetryingClient(launch)
        self._storage = storage
        self._sequence = 0
        self._told: str | None = None
        self._called_at = time.monotonic()

    @property
    def silence(self) -> float:
        return time.monotonic() - self._called_at

    def presentable(self, error: str) -> str:
        # A file's name that is not UTF-8 brings in characters that strict JSON cannot hold.
        return (
            self._redact(error)
            .encode(errors="backslashreplace")
            .decode()[-size_limits.ERROR_LENGTH :]
        )

    def mask(self, news: Report | Ending) -> None:
        """Take the secrets out of the texts that a job sends."""
        texts: Any = news
        for key in texts.keys() & {"error", "reason", "warning"}:
            texts[key] = self.presentable(texts[key])
        if self._redact.secrets:
            for key in texts.keys() & {"warnings", "notes"}:
                texts[key] = self._redact.within(texts[key])

    def sync(self, updates: list[Update], wanted: int, **more: Any) -> SyncAnswer:
        try:
            self._storage.sync()  # The database must never name a checkpoint that could be lost.
        except OSError as error:
            abort(f"a checkpoint could not be written: {error}")
        self._sequence += 1
        request = SyncRequest(sequence=self._sequence, updates=updates, wanted=wanted)
        # A call that ends a job is stored, so a repeat of it adds nothing.
        if any("ending" in update for update in updates) and (idle := self.meter.take_overhead()):
            request["overhead"] = idle
        if (packing := self.packing) and packing != self._told:
            request["packing"], self._told = self.presentable(packing), packing
        answer: SyncAnswer = self._line.call("POST", "sync", {**request, **more})
        self._called_at = time.monotonic()
        self.quiet_seconds = max(
            answer.get("quiet_seconds", self.quiet_seconds), _HEARTBEAT_SECONDS
        )
        return answer


def unbegun(job: Job) -> Update:
    """Gives a job back, for another worker."""
    ending = Ending(outcome="interrupted", seconds=0)
    return Update(trial=job["trial"], attempt=job["attempt"], reports=[], output="", ending=ending)
