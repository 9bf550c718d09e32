"""Waiting out a full disk or an absent store, with the lease kept and the user told why."""

import contextlib
import shutil
import socket
import tempfile
import time
from collections.abc import Callable
from urllib.parse import urlencode

from rungway import caps
from rungway.connection import Connection, Refused, Unreachable
from rungway.protocol import Launch

_LEAST_ROOM = caps.MIB


class Patience:
    def __init__(self, launch: Launch) -> None:
        self._connection = Connection(launch["url"], launch["token"], launch["lease_seconds"] / 4)
        self._path = f"/workers/{launch['worker']}/heartbeat"
        self._rank = launch["place"]["rank"] if "place" in launch else 0
        self._scratch = launch["scratch"] or tempfile.gettempdir()

    def close(self) -> None:
        self._connection.close()

    def wait(self, cause: str, seconds: float) -> None:
        told = f"{cause[:400]} (on {socket.gethostname()})"
        query = urlencode({"rank": self._rank, "hindrance": told}, errors="replace")
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            with contextlib.suppress(Refused, Unreachable):
                self._connection.call("POST", f"{self._path}?{query}")
            time.sleep(1)

    def wait_for_room(self, unless: Callable[[], bool] = lambda: False) -> bool:
        """On the disk that trials work on. Says whether it had to wait."""
        has_waited = False
        while shutil.disk_usage(self._scratch).free < _LEAST_ROOM and not unless():
            self.wait(f"the disk of {self._scratch} is full", 1)
            has_waited = True
        return has_waited
