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
from rungway.trainers.gang.rank_group import RankGroup, wait_to_be_stopped
from rungway.wire import Usage

_T = TypeVar("_T")

# One fault often shows on several ranks. Wait this long to learn which of them failed or died.
_SETTLE_SECONDS = 2


class GangLeader(RankGroup):
    """Rank 0 of a gang, which has a connection to each of the other ranks."""

    def __init__(
        self,
        size: int,
        host: str,
        secret: bytes,
        announce: Callable[[int], None],
        fail_job: Callable[[int, Ending], bool],
        add_usage: Callable[[Usage, float], None],
    ) -> None:
        """Wait until all the other ranks have connected.

        `announce` publishes the port. `fail_job` ends a trial's job, if it is still running.
        """
        self.size = size
        self._fail_job = fail_job
        self._add_usage = add_usage
        self._changed = threading.Condition()
        self._failed: dict[int, int] = {}  # each rank's last failed trial
        self._all_connected = True
        self._connections: dict[int, Connection[Any, Any]] = {}
        self._inboxes: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in range(size)]
        with Listener((host, 0), backlog=size, authkey=secret) as listener:
            announce(int(listener.address[1]))
            while len(self._connections) < size - 1:
                with contextlib.suppress(AuthenticationError, EOFError, OSError):
                    connection = listener.accept()
                    self._connections[connection.recv()] = connection
        for rank in self._connections:
            threading.Thread(target=self._listen, args=[rank], daemon=True).start()

    def broadcast(self, value: _T) -> _T:
        try:
            for connection in self._connections.values():
                connection.send(value)
        except OSError:
            wait_to_be_stopped()
        return value

    def gather(self, value: _T) -> list[_T]:
        return [value, *(inbox.get() for inbox in self._inboxes[1:])]

    def fail(self, trial: int, ending: Ending, is_early: bool) -> bool:
        def have_all() -> bool:
            return list(self._failed.values()).count(trial) == self.size

        with self._changed:
            self._failed[0] = trial
            self._changed.notify_all()
            self._changed.wait_for(lambda: have_all() or not self._all_connected, _SETTLE_SECONDS)
        if not self._all_connected:
            wait_to_be_stopped()
        return is_early and have_all()

    def _listen(self, rank: int) -> None:
        while True:
            try:
                kind, content = self._connections[rank].recv()
            except (EOFError, OSError):
                with self._changed:
                    self._all_connected = False
                    self._changed.notify_all()
                wait_to_be_stopped()
            if kind == "output":
                sys.stdout.write(
                    "".join(f"[rank {rank}] {line}\n" for line in content.splitlines())
                )
            elif kind == "usage":
                self._add_usage(*content)
            elif kind == "failure":
                self._handle_failure(rank, *content)
            else:
                self._inboxes[rank].put(content)

    def _handle_failure(self, rank: int, trial: int, ending: Ending) -> None:
        """End the job after another rank's failure, unless rank 0 fails too.

        This runs on the listening thread, since rank 0 may be waiting for that rank in a
        collective.
        """

        def is_explained() -> bool:
            return self._failed.get(0) == trial or not self._all_connected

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
