"""The node's folder of cached data. A file in use has a shared lock, and is never removed."""

import contextlib
import fcntl
import os
import pickle
import shutil
import time
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from rungway.common.terminal import byte_size
from rungway.trainers.common.errors import LoadError
from rungway.trainers.data import arrays

_IDLE_SECONDS = 600  # long enough for a worker's successor to find its data
_LOCKS = "locks"
_LARGE = ".large"  # Such a file is read piece by piece, and so does not count against the cap.


def node_folder(scratch: Path) -> Path:
    """Return the node's cache folder, which lies beside a worker's scratch folder."""
    return scratch.parent / f"rungway-data-{os.getuid()}"


class CacheFolder:
    """Stores values by name, and evicts the least recently used ones to stay under a cap."""

    def __init__(self, folder: Path, cap: float | None = None) -> None:
        """Use `folder`, up to `cap` bytes. The default cap is a quarter of the node's memory."""
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self.cap = memory / 4 if cap is None else cap
        self.given_cap = cap
        self._folder = folder
        self._locks: int | None = None

    def _open(self) -> int:
        if self._locks is None:
            self._folder.mkdir(0o700, exist_ok=True)
            status = self._folder.lstat()
            if status.st_uid != os.getuid() or status.st_mode & 0o022:  # Its files are unpickled.
                raise LoadError(f"others may write to the data cache, {self._folder}; remove it")
            self._locks = os.open(self._folder / _LOCKS, os.O_RDWR | os.O_CREAT, 0o600)
        return self._locks

    @contextlib.contextmanager
    def locked(self, name: str) -> Iterator[None]:
        """Hold an exclusive lock on a name across processes. Each name locks a byte of one file."""
        locks, byte = self._open(), zlib.crc32(name.encode())
        fcntl.lockf(locks, fcntl.LOCK_EX, 1, byte)
        try:
            yield
        finally:
            fcntl.lockf(locks, fcntl.LOCK_UN, 1, byte)

    def get(self, name: str) -> Any:
        """Return the value stored under a name, or None if there is none."""
        self._open()
        with contextlib.suppress(FileNotFoundError), open(self._folder / name, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            os.utime(file.fileno())
            return arrays.read(file)

    def put(self, name: str, value: object) -> bool:
        """Store a value. Return False if it cannot be pickled, or exceeds the cap or the disk."""
        draft = self._folder / f"{name}.{os.getpid()}"
        try:
            array_file = arrays.ArrayFile(value)
            with contextlib.ExitStack() as cleanup:
                with self.locked(_LOCKS):
                    if not self._make_room(array_file.size):
                        return False
                    file = cleanup.enter_context(open(draft, "wb"))
                    fcntl.flock(file, fcntl.LOCK_SH)
                    file.truncate(array_file.size)
                array_file.write(file)
                file.flush()
                os.fsync(file.fileno())
                draft.replace(self._folder / name)
        except (OSError, pickle.PicklingError, AttributeError, TypeError, RuntimeError):
            draft.unlink(missing_ok=True)
            return False
        return True

    def large_file(self, name: str, size: int, write: Callable[[BinaryIO], None]) -> BinaryIO:
        """Open the file of this name, which `write` fills if it is not there yet."""
        path, draft = self._folder / f"{name}{_LARGE}", self._folder / f"{name}.draft{_LARGE}"
        with self.locked(name), contextlib.ExitStack() as on_error:
            try:
                file: BinaryIO = on_error.enter_context(open(path, "rb"))
                fcntl.flock(file, fcntl.LOCK_SH)
                os.utime(file.fileno())
            except FileNotFoundError:
                self._make_room_on_disk(size)
                file = on_error.enter_context(open(draft, "w+b"))
                on_error.callback(draft.unlink, missing_ok=True)
                fcntl.flock(file, fcntl.LOCK_SH)
                write(file)
                os.fsync(file.fileno())
                draft.replace(path)
            on_error.pop_all()
        return file

    def _make_room_on_disk(self, size: int) -> None:
        for path, _ in self._entries():
            if path.suffix == _LARGE and shutil.disk_usage(self._folder).free < 2 * size:
                _remove_if_unused(path)
        if (free := shutil.disk_usage(self._folder).free) < size:
            raise LoadError(
                f"the data needs {byte_size(size)} in {self._folder}, and {byte_size(free)} is free"
            )

    def _entries(self) -> list[tuple[Path, os.stat_result]]:
        """List the stored files, the least recently used first."""
        found = []
        for path in self._folder.glob("*"):
            with contextlib.suppress(FileNotFoundError):
                found += [(path, path.stat())] if path.name != _LOCKS else []
        return sorted(found, key=lambda entry: entry[1].st_mtime)

    def _make_room(self, size: int) -> bool:
        if size > min(self.cap, shutil.disk_usage(self._folder).free / 2):
            return False
        entries = [entry for entry in self._entries() if entry[0].suffix != _LARGE]
        excess = size + sum(status.st_size for _, status in entries) - self.cap
        for path, status in entries:
            if excess > 0 and _remove_if_unused(path):
                excess -= status.st_size
        return excess <= 0

    def sweep(self) -> None:
        """Remove the files that no worker holds or has opened recently."""
        for path, status in self._entries():
            if time.time() - status.st_mtime > _IDLE_SECONDS:
                _remove_if_unused(path)


def _remove_if_unused(path: Path) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()
        return True
    return False
