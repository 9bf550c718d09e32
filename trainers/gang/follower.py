"""A rank other than 0. It trains what rank 0 trains, and forwards its output and usage."""

import os
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Client
from typing import TypeVar

from rungway.common.protocol import Action, Ending, Job, Report
from rungway.trainers.gang.rank_group import RankGroup, wait_to_be_stopped
from rungway.trainers.process.environment import Redactor
from rungway.trainers.process.meter import Meter
from rungway.trainers.process.output import Output

_T = TypeVar("_T")

_OUTPUT_SECONDS = 0.2


class GangFollower(RankGroup):
    def __init__(
        self, rank: int, size: int, address: tuple[str, int], secret: bytes, meter: Meter
    ) -> None:
        self._meter = meter
        self.rank, self.size = rank, size
        self._connection = Client(address, authkey=secret)
        self._connection.send(rank)
        self._sending = threading.Lock()
        self._output = Output(os.dup(1), Redactor([], {}))  # Rank 0 masks the secrets.
        self._unfinished = ""
        threading.Thread(target=self._forward_output, daemon=True).start()

    def _send(self, kind: str, content: object = None) -> None:
        with self._sending:
            lines, _, self._unfinished = (self._unfinished + self._output.take(False)).rpartition(
                "\n"
            )
            if kind != "output" or len(self._unfinished) > 10_000:
                lines, self._unfinished = f"{lines}\n{self._unfinished}".strip("\n"), ""
            try:
                if lines:
                    self._connection.send(("output", lines))
                if self._meter.is_running:
                    self._connection.send(
                        ("usage", (self._meter.take_usage(), self._meter.take_overhead()))
                    )
                if kind != "output":
                    self._connection.send((kind, content))
            except OSError:
                wait_to_be_stopped()

    def _forward_output(self) -> None:
        while True:
            time.sleep(_OUTPUT_SECONDS)
            self._send("output")

    def broadcast(self, value: _T) -> _T:
        try:
            agreed: _T = self._connection.recv()
        except (EOFError, OSError):
            wait_to_be_stopped()
        return agreed

    def gather(self, value: _T) -> list[_T]:
        self._send("value", value)
        return []

    def has_message(self, seconds: float = 0) -> bool:
        return self._connection.poll(seconds)

    def fail(self, trial: int, ending: Ending, is_early: bool) -> bool:
        self._send("failure", (trial, ending))
        return True


class NullChannel:
    """A follower's channel, which discards everything. Only rank 0 reports to the service."""

    order: Action | None = None

    def report(self, report: Report) -> None:
        pass

    def end(self, last: Report | None, ending: Ending, *, more: bool = True) -> Job | None:
        return None


def start_heartbeat(beat: Callable[[], None], seconds: float) -> None:
    def loop() -> None:
        while True:
            beat()
            time.sleep(seconds)

    threading.Thread(target=loop, daemon=True).start()
