"""Files that never change, which each checkpoint takes over from the one before it.

They are hard links in a folder, and copies made by the store itself in a bucket. So every
checkpoint is whole without another, and the worker writes only what is new.
"""

import contextlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rungway.common import checksums
from rungway.common.checksums import Checksum
from rungway.common.storage import SEGMENTS, Storage, open_storage


class Segments:
    """One job's segments. Within a trial and its clones, a name always has the same content."""

    def __init__(self) -> None:
        self.source: Callable[[], Mapping[str, Callable[[], bytes]]] = dict
        """Gives the segments that the trial has now, each with what reads it from memory."""
        self._folder = Path()
        self._latest = ""  # the key of the checkpoint that was opened or saved last
        self._known: dict[str, Checksum] = {}

    def opened(self, key: str, folder: Path) -> None:
        if (folder / SEGMENTS).exists():
            self._latest, self._folder = key, folder
            self._known = checksums.read(open_storage(str(folder)), ".")

    def read(self, name: str) -> bytes:
        """Read a segment of the checkpoint that the job began with."""
        return (self._folder / SEGMENTS / name).read_bytes()

    def store(self, storage: Storage, key: str, draft: Path) -> dict[str, Checksum]:
        """Put the segments into a new checkpoint, and return their checksums by path."""
        if not (readers := {f"{SEGMENTS}/{name}": read for name, read in self.source().items()}):
            return {}
        (draft / SEGMENTS).mkdir()

        def store(path: str) -> Checksum:
            if path in self._known:
                # The earlier checkpoint may be gone, or the file system may have no links.
                with contextlib.suppress(OSError):
                    storage.duplicate(f"{self._latest}/{path}", f"{key}/{path}")
                    return self._known[path]
            (draft / path).write_bytes(content := readers[path]())
            return Checksum().plus(content)

        with ThreadPoolExecutor(8 if storage.is_remote else 1) as threads:
            stored = dict(zip(readers, threads.map(store, readers), strict=True))
        self._latest, self._known = key, stored
        return stored
