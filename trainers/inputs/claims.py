"""A lock between workers on any nodes, kept in the storage, which is all that they share.

A worker writes a file of its own, and has the lock if it then finds no other. It rewrites that file
while it works, so one that stays the same has lost its worker. No two clocks are compared.
"""

import contextlib
import itertools
import random
import secrets
import threading
import time
from collections.abc import Iterator

from rungway.common.storage import DRAFT_PREFIX, Storage

RENEWAL_SECONDS, STALE_SECONDS = 2.0, 30.0


class Claim:
    def __init__(self, storage: Storage, folder: str) -> None:
        self._storage, self._folder = storage, folder
        self._own = f"{folder}/{secrets.token_hex(8)}"
        self._first_seen: dict[tuple[str, bytes], float] = {}

    def take(self) -> bool:
        """Try once to get the lock."""
        if self._has_rivals():
            return False
        self._storage.write(self._own, b"0")
        if not self._has_rivals():
            return True
        self._storage.delete(self._own)
        time.sleep(random.SystemRandom().uniform(0, 0.5))  # Or the same two would meet again.
        return False

    def _has_rivals(self) -> bool:
        names = (n for n in self._storage.names(self._folder) if not n.startswith(DRAFT_PREFIX))
        others = {f"{self._folder}/{name}" for name in names} - {self._own}
        return bool([key for key in others if self._is_live(key)])

    def _is_live(self, key: str) -> bool:
        try:
            since = self._first_seen.setdefault((key, self._storage.read(key)), time.monotonic())
        except FileNotFoundError:
            return False
        if is_stale := time.monotonic() - since > STALE_SECONDS:
            self._storage.delete(key)
        return not is_stale

    @contextlib.contextmanager
    def renewed(self) -> Iterator[None]:
        """Keep the lock while the block runs, and then give it up."""
        done = threading.Event()

        def renew() -> None:
            for count in itertools.count(1):
                if done.wait(RENEWAL_SECONDS):
                    return
                with contextlib.suppress(OSError):
                    self._storage.write(self._own, b"%d" % count)

        (thread := threading.Thread(target=renew, daemon=True)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()
            with contextlib.suppress(OSError):
                self._storage.delete(self._own)
