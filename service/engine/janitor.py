"""Deletes files in the background, once the database no longer names them."""

import logging
import threading
from collections import deque
from collections.abc import Callable

from rungway.storage import Storage, checkpoint_key

_log = logging.getLogger(__name__)

_ROUND_SECONDS = 1.0  # Waking for each file would slow the workers' calls.


class Janitor:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._chores: deque[Callable[[], None]] = deque()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="janitor", daemon=True)
        self._thread.start()

    def delete(self, experiment: str, name: str = "") -> None:
        """One checkpoint, or with no name all of the experiment's."""
        self._chores.append(lambda: self._storage.delete(checkpoint_key(experiment, name)))

    def sweep(self, experiment: str, unneeded: Callable[[list[str]], list[str]]) -> None:
        """Delete what was written and never reported, or was still to be deleted at a crash."""

        def chore() -> None:
            for name in unneeded(self._storage.names(checkpoint_key(experiment))):
                self._storage.delete(checkpoint_key(experiment, name))

        self._chores.append(chore)

    def close(self) -> None:
        """Returns once the chores are done."""
        self._closing.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._closing.wait(_ROUND_SECONDS) or self._chores:
            for _ in range(len(self._chores)):
                try:
                    self._chores.popleft()()
                except Exception:
                    _log.exception("could not delete old checkpoints")
