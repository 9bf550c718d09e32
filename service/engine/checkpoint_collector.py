"""Deletes files in the background, once the database no longer names them."""

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TypeVar

from rungway.common.storage import HOLDS, Storage, StorageUnavailable, checkpoint_key
from rungway.service.errors import Unavailable

_log = logging.getLogger(__name__)
_Task = TypeVar("_Task")

_ROUND_SECONDS = 1.0  # Waking for each file would slow the workers' calls.
_SWEEPS_A_ROUND = 50


class CheckpointCollector:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._sweeps: deque[tuple[str, Callable[[list[str]], list[str]]]] = deque()
        self._obsolete: deque[str] = deque()
        self._pins: list[str] = []
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="checkpoint collector", daemon=True)
        self._thread.start()

    def delete(self, experiment: str, name: str = "") -> None:
        """Queue one checkpoint for deletion, or with no name all of the experiment's."""
        self._obsolete.append(checkpoint_key(experiment, name))

    def delete_key(self, key: str) -> None:
        """Queue any other file or folder for deletion."""
        self._obsolete.append(key)

    def sweep(self, experiment: str, unneeded: Callable[[list[str]], list[str]]) -> None:
        """Delete what was written and never reported, or was still to be deleted at a crash."""
        self._sweeps.append((experiment, unneeded))

    @contextlib.contextmanager
    def pinned(self, key: str) -> Iterator[None]:
        """Put off a checkpoint's deletion until the block ends."""
        self._pins.append(key)
        try:
            yield
        finally:
            self._pins.remove(key)

    def close(self) -> None:
        """Run a last round of deletions, and stop the thread."""
        self._closing.set()
        self._thread.join()

    def _run(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.wait(_ROUND_SECONDS)
            # What meets an outage stays in its queue for the next round.
            with contextlib.suppress(StorageUnavailable, Unavailable):
                _process(
                    self._sweeps,
                    min(len(self._sweeps), _SWEEPS_A_ROUND),
                    lambda sweep: self._find_unneeded(*sweep),
                )
            with contextlib.suppress(OSError):
                # Counted first: a backup that begins later has no need of these.
                if (count := len(self._obsolete)) and not self._is_held():
                    _process(self._obsolete, count, self._delete)

    def _delete(self, key: str) -> None:
        if key in self._pins:
            self._obsolete.append(key)
        else:
            self._storage.delete(key)

    def _find_unneeded(self, experiment: str, unneeded: Callable[[list[str]], list[str]]) -> None:
        for name in unneeded(self._storage.names(checkpoint_key(experiment))):
            self.delete(experiment, name)

    def _is_held(self) -> bool:
        """Return whether a backup forbids deletions. Its hold is named by the time it lapses."""
        ends = [name.partition("-")[0] for name in self._storage.names(HOLDS)]
        return any(end.isdecimal() and int(end) > time.time() for end in ends)


def _process(queue: deque[_Task], count: int, do: Callable[[_Task], None]) -> None:
    for _ in range(count):
        try:
            do(queue[0])
        except (StorageUnavailable, Unavailable):
            queue.append(queue.popleft())  # One that keeps failing must not hold the rest up.
            raise
        except Exception:
            _log.exception("could not delete old checkpoints")
        queue.popleft()
