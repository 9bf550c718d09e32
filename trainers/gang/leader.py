"""Rank 0: it alone takes jobs from the service, and the others report to it."""

import contextlib
import os
import queue
import sys
import threading
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, Listener
from typing import Any, TypeVar

from rungway.common.protocol import Ending
from rungway.trainers.gang.rank_group import RankGroup, linger
from rungway.wire import Usage

_T = TypeVar("_T")

# One fault often shows on several ranks. This long tells a death from an error, and one from all.
_SETTLE_SECONDS = 2


class Leader(RankGroup):
    def __init__(
        self,
        size: int,
        host: str,
        secret: bytes,
        announce: Callable[[int], None],
        fail_job: Callable[[int, Ending], bool],
        hear_usage: Callable[[Usage, float], None],
    ) -> None:
        """`announce` publishes the port. `fail_job` ends a trial's job, if it is still running."""
        self.size = size
        self._fail_job = fail_job
        self._hear_usage = hear_usage
        self._changed = threading.Condition()
        self._failed: dict[int, int] = {}  # each rank's last failed trial
        self._is_whole = True
        self._lines: dict[int, Connection[Any, Any]] = {}
        self._inboxes: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in range(size)]
        with Listener((host, 0), backlog=size, authkey=secret) as door:
            announce(int(door.address[1]))
            while len(self._lines) < size - 1:
                with contextlib.suppress(AuthenticationError, EOFError, OSError):
                    line = door.accept()
                    self._lines[line.recv()] = line
        for rank in self._lines:
            threading.Thread(target=self._listen, args=[rank], daemon=True).start()

    def agree(self, value: _T) -> _T:
        try:
            for line in self._lines.values():
                line.send(value)
        except OSError:
            linger()
        return value

    def gather(self, value: _T) -> list[_T]:
        return [value, *(inbox.get() for inbox in self._inboxes[1:])]

    def fail(self, trial: int, ending: Ending, is_early: bool) -> bool:
        def have_all() -> bool:
            return list(self._failed.values()).count(trial) == self.size

        with self._changed:
            self._failed[0] = trial
            self._changed.notify_all()
            self._changed.wait_for(lambda: have_all() or not self._is_whole, _SETTLE_SECONDS)
        if not self._is_whole:
            linger()
        return is_early and have_all()

    def _listen(self, rank: int) -> None:
        while True:
            try:
                kind, content = self._lines[rank].recv()
            except (EOFError, OSError):
                with self._changed:
                    self._is_whole = False
                    self._changed.notify_all()
                linger()
            if kind == "output":
                sys.stdout.write(
                    "".join(f"[rank {rank}] {line}\n" for line in content.splitlines())
                )
            elif kind == "usage":
                self._hear_usage(*content)
            elif kind == "failure":
                self._hear_of_failure(rank, *content)
            else:
                self._inboxes[rank].put(content)

    def _hear_of_failure(self, rank: int, trial: int, ending: Ending) -> None:
        """Rank 0 may be waiting for that rank in a collective, so this thread ends the job."""

        def is_explained() -> bool:
            return self._failed.get(0) == trial or not self._is_whole

        with self._changed:
            self._failed[rank] = trial
            self._changed.notify_all()
            if self._changed.wait_for(is_explained, _SETTLE_SECONDS):
                return
        *trace, cause = ending["error"].strip().splitlines() or ["it gave no cause"]
        ending["error"] = "\n".join([*trace, f"rank {rank}: {cause}"])
        if "reason" in ending:
            ending["reason"] = f"rank {rank}: {ending['reason']}"
        if self._fail_job(trial, ending):
            os._exit(0)
