"""Waiting out a full disk or unreachable storage, while keeping the lease and reporting why."""

import contextlib
import math
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import TypeVar
from urllib.parse import urlencode

from rungway.common import size_limits
from rungway.common.http import HttpConnection, Refused, Unreachable
from rungway.common.processes import OWN_THREAD
from rungway.common.protocol import Launch
from rungway.common.retry import Backoff
from rungway.common.storage import outage_cause

_T = TypeVar("_T")

_LEAST_ROOM = size_limits.MIB
_LONGEST_PAUSE_SECONDS = 15


class OutageRetry:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._scratch = launch["scratch"] or tempfile.gettempdir()
        self._slow_since: float | None = None
        self._watcher: threading.Thread | None = None

    @contextlib.contextmanager
    def keeping_the_lease(self) -> Iterator[None]:
        """Send heartbeats if the block, which holds up the worker's calls, turns out to be slow."""
        if self._watcher is None:
            self._watcher = threading.Thread(
                target=self._watch_for_slowness, name=OWN_THREAD, daemon=True
            )
            self._watcher.start()
        self._slow_since = time.monotonic()
        try:
            yield
        finally:
            self._slow_since = None

    def _watch_for_slowness(self) -> None:
        patience = self._launch["lease_seconds"] / 8

        def is_quick() -> bool:
            since = self._slow_since
            return since is None or time.monotonic() - since < patience

        while True:
            time.sleep(patience)
            self.wait_for(is_quick, "the storage is slow to write a checkpoint")

    @contextlib.contextmanager
    def reporting_blocked(self, cause: str) -> Iterator[None]:
        """Send heartbeats with the blocked reason while the block runs.

        A thread sends them, since one try at unreachable storage can take minutes.
        """
        launch, done = self._launch, threading.Event()
        rank = launch["place"]["rank"] if "place" in launch else 0
        reason = f"{cause[:400]} (on {socket.gethostname()})"
        query = urlencode({"rank": rank, "hindrance": reason}, errors="replace")

        def send_heartbeats() -> None:
            connection = HttpConnection(launch["url"], launch["token"], launch["lease_seconds"] / 4)
            while not done.is_set():
                with contextlib.suppress(Refused, Unreachable):
                    connection.call("POST", f"/workers/{launch['worker']}/heartbeat?{query}")
                done.wait(1)
            connection.close()

        threading.Thread(target=send_heartbeats, daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def retry(self, action: Callable[[], _T]) -> _T:
        """Run an action, and retry it for as long as it meets a passing storage fault."""
        backoff = None
        with contextlib.ExitStack() as waiting:
            while True:
                try:
                    return action()
                except Exception as error:
                    if not (cause := outage_cause(error)):
                        raise
                if backoff is None:
                    waiting.enter_context(self.reporting_blocked(cause))
                    backoff = Backoff(math.inf, 1, _LONGEST_PAUSE_SECONDS)
                backoff.wait()

    def wait_for_room(self, unless: Callable[[], bool] = lambda: False) -> bool:
        """Wait until the scratch disk has free space. Returns whether it had to wait."""
        if not self._is_full():
            return False
        with self.reporting_blocked(f"the disk of {self._scratch} is full"):
            while self._is_full() and not unless():
                time.sleep(1)
        return True

    def wait_for(self, is_there: Callable[[], bool], cause: str) -> None:
        """Wait for a condition, and report `cause` as the blocked reason meanwhile."""
        if not is_there():
            with self.reporting_blocked(cause):
                while not is_there():
                    time.sleep(0.2)

    def _is_full(self) -> bool:
        return shutil.disk_usage(self._scratch).free < _LEAST_ROOM
