"""Any rank but 0: it trains what rank 0 trains, and passes its output on."""

import os
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Client
from typing import TypeVar

from rungway.common.protocol import Action, Ending, Job, Report
from rungway.trainers.gang.rank_group import RankGroup, linger
from rungway.trainers.worker.environment import Redactor
from rungway.trainers.worker.meter import Meter
from rungway.trainers.worker.output import Output

_T = TypeVar("_T")

_OUTPUT_SECONDS = 0.2


class Follower(RankGroup):
    def __init__(
        self, rank: int, size: int, address: tuple[str, int], secret: bytes, meter: Meter
    ) -> None:
        self._meter = meter
        self.rank, self.size = rank, size
        self._line = Client(address, authkey=secret)
        self._line.send(rank)
        self._sending = threading.Lock()
        self._output = Output(os.dup(1), Redactor([], {}))  # Rank 0 masks the secrets.
        self._unfinished = ""
        threading.Thread(target=self._pass_output_on, daemon=True).start()

    def _send(self, kind: str, content: object = None) -> None:
        with self._sending:
            lines, _, self._unfinished = (self._unfinished + self._output.take(False)).rpartition(
                "\n"
            )
            if kind != "output" or len(self._unfinished) > 10_000:
                lines, self._unfinished = f"{lines}\n{self._unfinished}".strip("\n"), ""
            try:
                if lines:
                    self._line.send(("output", lines))
                if self._meter.is_running:
                    self._line.send(("usage", (self._meter.lap(), self._meter.take_overhead())))
                if kind != "output":
                    self._line.send((kind, content))
            except OSError:
                linger()

    def _pass_output_on(self) -> None:
        while True:
            time.sleep(_OUTPUT_SECONDS)
            self._send("output")

    def agree(self, value: _T) -> _T:
        try:
            agreed: _T = self._line.recv()
        except (EOFError, OSError):
            linger()
        return agreed

    def gather(self, value: _T) -> list[_T]:
        self._send("value", value)
        return []

    def has_word(self, seconds: float = 0) -> bool:
        return self._line.poll(seconds)

    def fail(self, trial: int, ending: Ending, is_early: bool) -> bool:
        self._send("failure", (trial, ending))
        return True


class Silence:
    """A follower's channel: only rank 0's news reaches the service."""

    order: Action | None = None

    def report(self, report: Report) -> None:
        pass

    def end(self, last: Report | None, ending: Ending, *, more: bool = True) -> Job | None:
        return None


def keep_beating(beat: Callable[[], None], seconds: float) -> None:
    def loop() -> None:
        while True:
            beat()
            time.sleep(seconds)

    threading.Thread(target=loop, daemon=True).start()
