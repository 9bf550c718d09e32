"""Deletes files in the background, once the database no longer names them."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from rungway.storage import Storage, checkpoint_key

_log = logging.getLogger(__name__)


class Janitor:
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="janitor")

    def delete(self, experiment: str, name: str = "") -> None:
        """One checkpoint, or with no name all of the experiment's."""
        self._submit(lambda: self._storage.delete(checkpoint_key(experiment, name)))

    def sweep(self, experiment: str, unneeded: Callable[[list[str]], list[str]]) -> None:
        """Delete what lost workers wrote and never reported."""

        def chore() -> None:
            for name in unneeded(self._storage.names(checkpoint_key(experiment))):
                self._storage.delete(checkpoint_key(experiment, name))

        self._submit(chore)

    def _submit(self, chore: Callable[[], None]) -> None:
        def attempt() -> None:
            try:
                chore()
            except Exception:
                _log.exception("could not delete old checkpoints")

        self._thread.submit(attempt)

    def close(self) -> None:
        self._thread.shutdown()
