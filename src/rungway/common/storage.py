"""The storage of code archives and checkpoints: a folder, or any fsspec URL."""

import contextlib
import errno
import fnmatch
import os
import shutil
import stat
import sys
import tempfile
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any, NamedTuple, cast
from urllib.parse import unquote, urlsplit

from rungway.common import size_limits

_MANY_FOLDERS = 4
_LITTLE_UNWRITTEN = 32 * size_limits.MIB
_LOCAL_CHUNK, _REMOTE_CHUNK = size_limits.MIB, 16 * size_limits.MIB
# These have no folders, and their `makedirs` would create a bucket.
_OBJECT_STORES = {"s3", "gs", "abfs"}

HOLDS = "holds"
"""While a backup keeps a hold in this folder, no checkpoint is deleted."""
PROFILES = "profiles"
OWN_BUCKET = "RUNGWAY_S3_BUCKET"
"""The variable that gives one bucket an endpoint and keys of its own."""
DRAFT_PREFIX = ".rungway-draft-"
FILE_INDEX = ".rungway-files.json"
SEGMENTS = ".rungway-segments"
"""A checkpoint's folder of what only training needs, and that it shares with other checkpoints."""
PREPARED = "prepared"
"""The folder of the results of an experiment's preparation steps, beside its checkpoints."""


class StorageUnavailable(OSError):
    """A request to a remote store failed. It may succeed later."""


class StorageRefused(OSError):
    """A remote store refused the keys, or has no such bucket. Trying again will not help."""


class Entry(NamedTuple):
    """A file or a folder, with its path below the folder that was listed."""

    name: str
    size: int
    mode: int = stat.S_IFREG | 0o644
    modified: float = 0


def outage_cause(error: BaseException | None) -> str | None:
    """Describe the outage behind an error: a full disk or an unavailable store. Else return None.

    It follows the chain of exceptions, because torch wraps both.
    """
    while error:
        if isinstance(error, StorageUnavailable):
            return str(error)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            return "the disk for checkpoints and code is full"
        error = error.__context__
    return None


def code_key(digest: str) -> str:
    return f"code/{digest}"


def mirror_key(experiment: str, tracker: str = "") -> str:
    """Return the key of the record of what a tracker has been sent."""
    return f"trackers/{experiment}/{tracker}".rstrip("/")


def checkpoint_key(experiment: str, name: str = "") -> str:
    return f"checkpoints/{experiment}/{name}".rstrip("/")


def checkpoint_prefix(trial: int, attempt: int) -> str:
    """Return the prefix of an attempt's checkpoints, so that a stale attempt overwrites nothing."""
    return f"trial{trial}-attempt{attempt}-"


class Storage(ABC):
    """Files and folders by key. A file is durable once written, and a folder after `sync`."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")

    def locate(self, key: str) -> str:
        return f"{self.url}/{key}"

    @property
    def is_remote(self) -> bool:
        """Whether it is an object store, which keeps no links, modes, times or empty folders."""
        return "://" in self.url

    @abstractmethod
    def write(self, key: str, content: bytes) -> None: ...

    @abstractmethod
    def replacing(self, key: str) -> AbstractContextManager[IO[bytes]]:
        """Yield a file that atomically replaces `key` when the block ends."""

    @abstractmethod
    def read(self, key: str) -> bytes: ...

    @abstractmethod
    def read_range(self, key: str, start: int, stop: int) -> bytes: ...

    @abstractmethod
    def duplicate(self, source: str, key: str) -> None:
        """Give a file that never changes a second key, without moving its content through here."""

    @abstractmethod
    def exists(self, key: str) -> bool: ...

    @abstractmethod
    def names(self, key: str) -> list[str]:
        """List a folder's entries. An absent folder has none."""

    @abstractmethod
    def size(self, key: str) -> int:
        """Return the bytes in a file or a folder. An absent one has none."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Remove a file or a folder, if it is there."""

    @abstractmethod
    def entries(self, key: str) -> list[Entry]:
        """List all that lies below a folder, in order. An absent folder has nothing."""

    @abstractmethod
    def chunks(self, key: str) -> Iterator[bytes]:
        """Yield a file's content in pieces."""

    def free_bytes(self) -> int | None:
        """Return how much more it can hold, if that is known."""
        return None

    @abstractmethod
    def draft(self, key: str) -> Path:
        """Return an empty local folder, to be given to `commit` or to `discard`."""

    @abstractmethod
    def commit(self, key: str, draft: Path) -> None:
        """Store a draft under its key. If that fails, it may be tried again."""

    def discard(self, draft: Path) -> None:
        shutil.rmtree(draft, ignore_errors=True)

    @contextlib.contextmanager
    def writing(self, key: str) -> Iterator[Path]:
        """Yield an empty local folder, whose content is stored under `key` when the block ends."""
        draft = self.draft(key)
        try:
            yield draft
            self.commit(key, draft)
        except BaseException:
            self.discard(draft)
            raise

    def sync(self) -> None:  # noqa: B027 (an upload is durable when it ends)
        """Make the folders written so far durable. Another thread may be writing more."""

    @abstractmethod
    def reading(self, key: str, unneeded: str | None = None) -> AbstractContextManager[Path]:
        """Yield a local folder with the content of `key`. The caller must not change it.

        The files whose paths in it match the pattern `unneeded` may be left out.
        """


def open_storage(url: str, staging: Path | None = None) -> Storage:
    """Open a folder or an fsspec URL. Local copies of remote folders are made in `staging`."""
    path = url.removeprefix("file://")
    return _Remote(url, staging) if "://" in path else _Folder(os.path.abspath(path))


def file_system_of(url: str) -> tuple[Any, str]:
    """Return fsspec's file system for a URL, and the path in it."""
    import fsspec  # Slow to import, and a folder needs none of it.

    options: dict[str, Any] = {"use_listings_cache": False}
    own, wanted = urlsplit(os.environ.get(OWN_BUCKET, "")), urlsplit(url)
    if wanted.scheme == "s3" and wanted.netloc == own.path.strip("/"):
        endpoint = f"{own.scheme}://{own.netloc.rpartition('@')[2]}"
        key, secret = unquote(own.username or ""), unquote(own.password or "")
        options |= {"endpoint_url": endpoint, "key": key, "secret": secret}
    return cast(tuple[Any, str], fsspec.url_to_fs(url, **options))


def entries_in(folder: Path, prefix: str = "") -> list[Entry]:
    """List all that lies below a local folder, each folder before its content."""
    found = []
    with contextlib.suppress(FileNotFoundError):
        for name in sorted(os.listdir(folder / prefix)):
            if not name.startswith(DRAFT_PREFIX) and (path := folder / prefix / name).exists():
                status = path.stat()
                found.append(Entry(prefix + name, status.st_size, status.st_mode, status.st_mtime))
                found += entries_in(folder, f"{prefix}{name}/") if path.is_dir() else []
    return found


def chunks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb", buffering=0) as file:
        while chunk := file.read(_LOCAL_CHUNK):
            yield chunk


def _sync(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _is_quick_to_sync_whole(path: str) -> bool:
    """Return whether the path is on a local Linux disk, with few dirty pages to write."""
    if sys.platform != "linux" or not os.major(os.stat(path).st_dev):
        return False
    unwritten = Path("/proc/meminfo").read_bytes().partition(b"Dirty:")[2].split(None, 1)
    return bool(unwritten) and int(unwritten[0]) * size_limits.KIB < _LITTLE_UNWRITTEN


def _sync_file_system(path: str) -> None:
    """Sync the whole file system, which is quicker than syncing many small checkpoints."""
    import ctypes  # Only a batch of very short jobs pays for this import.

    descriptor = os.open(path, os.O_RDONLY)
    try:
        if ctypes.CDLL(None, use_errno=True).syncfs(descriptor):
            raise OSError(code := ctypes.get_errno(), os.strerror(code), path)
    finally:
        os.close(descriptor)


def _make_durably(folder: Path) -> None:
    if not folder.is_dir():
        _make_durably(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


class _Folder(Storage):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._unsynced: deque[str] = deque()
        self._syncers = ThreadPoolExecutor(4)  # A disk serves several syncs in the time of one.

    def write(self, key: str, content: bytes) -> None:
        with self.replacing(key) as file:
            file.write(content)

    @contextlib.contextmanager
    def replacing(self, key: str) -> Iterator[IO[bytes]]:
        path = Path(self.locate(key))
        _make_durably(path.parent)
        with tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=path.parent) as drafts:
            with (draft := Path(drafts, "draft")).open("wb") as file:
                yield file
            _sync(draft)
            os.replace(draft, path)
        _sync(path.parent)

    def read(self, key: str) -> bytes:
        return Path(self.locate(key)).read_bytes()

    def read_range(self, key: str, start: int, stop: int) -> bytes:
        with open(self.locate(key), "rb") as file:
            file.seek(start)
            return file.read(stop - start)

    def duplicate(self, source: str, key: str) -> None:
        os.link(self.locate(source), self.locate(key))

    def exists(self, key: str) -> bool:
        return os.path.exists(self.locate(key))

    def names(self, key: str) -> list[str]:
        return os.listdir(self.locate(key)) if self.exists(key) else []

    def size(self, key: str) -> int:
        total, top = 0, Path(self.locate(key))
        # Unlike `rglob`, `walk` skips a folder that is gone by the time it gets there.
        below = [Path(folder, name) for folder, _, names in os.walk(top) for name in names]
        for path in (top, *below):
            with contextlib.suppress(FileNotFoundError):  # A running search deletes as it goes.
                total += 0 if path.is_dir() else path.lstat().st_size
        return total

    def delete(self, key: str) -> None:
        shutil.rmtree(self.locate(key), ignore_errors=True)
        with contextlib.suppress(OSError):
            os.unlink(self.locate(key))

    def entries(self, key: str) -> list[Entry]:
        return entries_in(Path(self.locate(key)))

    def chunks(self, key: str) -> Iterator[bytes]:
        return chunks_of(Path(self.locate(key)))

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.url).free

    def draft(self, key: str) -> Path:
        # No rename is needed: a checkpoint exists only once the database names it.
        folder = Path(self.locate(key))
        _make_durably(folder.parent)
        folder.mkdir()
        return folder

    def commit(self, key: str, draft: Path) -> None:
        self._unsynced.append(str(draft))

    def sync(self) -> None:
        folders = [self._unsynced.popleft() for _ in range(len(self._unsynced))]
        if len(folders) >= _MANY_FOLDERS and _is_quick_to_sync_whole(folders[0]):
            _sync_file_system(folders[0])
            return
        files, parents = [], {os.path.dirname(folder) for folder in folders}
        for folder in folders:
            for parent, inner, names in os.walk(folder):
                # A rank may be adding its file, which it makes durable itself.
                inner[:] = [name for name in inner if not name.startswith(DRAFT_PREFIX)]
                parents.add(parent)
                files += [os.path.join(parent, name) for name in names]
        list(self._syncers.map(_sync, [*files, *parents]))

    @contextlib.contextmanager
    def reading(self, key: str, unneeded: str | None = None) -> Iterator[Path]:
        if not self.exists(key):
            raise FileNotFoundError(self.locate(key))
        yield Path(self.locate(key))


class _Remote(Storage):
    def __init__(self, url: str, staging: Path | None) -> None:
        super().__init__(url)
        self._staging = staging
        self._files, self._root = file_system_of(self.url)
        self._has_folders = _OBJECT_STORES.isdisjoint(self._files.protocol)

    @contextlib.contextmanager
    def _remote_path(self, key: str, may_be_absent: bool = True) -> Iterator[str]:
        """Yield a key's remote path, and turn any back end's errors into this module's."""
        try:
            yield f"{self._root}/{key}"
        except FileNotFoundError as error:
            if may_be_absent:
                raise
            fix = "create it, or correct RUNGWAY_STORAGE_URL"
            raise StorageRefused(f"{self.url} does not exist ({error}); {fix}") from None
        except PermissionError as error:
            fix = "check RUNGWAY_STORAGE_URL, and the keys of the service and the workers"
            raise StorageRefused(f"{self.url} refused access ({error}); {fix}") from None
        except Exception as error:
            raise StorageUnavailable(f"the storage is not available: {error}") from None

    def _make_parent(self, path: str) -> None:
        if self._has_folders:
            self._files.makedirs(path.rpartition("/")[0], exist_ok=True)

    def write(self, key: str, content: bytes) -> None:
        with self._remote_path(key, may_be_absent=False) as path:
            self._make_parent(path)
            self._files.pipe_file(path, content)

    @contextlib.contextmanager
    def replacing(self, key: str) -> Iterator[IO[bytes]]:
        with tempfile.NamedTemporaryFile(dir=self._staging) as file:
            yield file
            file.flush()
            with self._remote_path(key, may_be_absent=False) as path:
                self._files.put_file(file.name, path)

    def read(self, key: str) -> bytes:
        with self._remote_path(key) as path:
            return bytes(self._files.cat_file(path))

    def read_range(self, key: str, start: int, stop: int) -> bytes:
        with self._remote_path(key) as path:
            return bytes(self._files.cat_file(path, start=start, end=stop))

    def duplicate(self, source: str, key: str) -> None:
        with self._remote_path(key) as path:
            self._make_parent(path)
            self._files.cp_file(f"{self._root}/{source}", path)

    def exists(self, key: str) -> bool:
        # Keys that are limited to a prefix are refused where others are told "not found".
        with contextlib.suppress(StorageRefused), self._remote_path(key) as path:
            return bool(self._files.exists(path))
        folder, _, name = key.rpartition("/")
        return name in self.names(folder)

    def names(self, key: str) -> list[str]:
        paths = []
        with contextlib.suppress(FileNotFoundError), self._remote_path(key) as path:
            paths = self._files.ls(path, detail=False)
        return [path.rstrip("/").rpartition("/")[2] for path in paths]

    def size(self, key: str) -> int:
        with contextlib.suppress(FileNotFoundError), self._remote_path(key) as path:
            return int(self._files.du(path))
        return 0

    def delete(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError), self._remote_path(key) as path:
            self._files.rm(path, recursive=True)

    def entries(self, key: str) -> list[Entry]:
        with self._remote_path(key) as path:
            found = self._files.find(path, detail=True)
        return sorted(Entry(name[len(path) + 1 :], found[name]["size"]) for name in found)

    def chunks(self, key: str) -> Iterator[bytes]:
        with self._remote_path(key) as path:
            size = self._files.size(path)
        for start in range(0, size, _REMOTE_CHUNK):
            yield self.read_range(key, start, min(start + _REMOTE_CHUNK, size))

    def draft(self, key: str) -> Path:
        return Path(tempfile.mkdtemp(dir=self._staging))

    def commit(self, key: str, draft: Path) -> None:
        with self._remote_path(key, may_be_absent=False) as path:
            # With names, and not a folder, nothing is taken for a pattern or nested on a retry.
            names = [entry.name for entry in entries_in(draft) if not stat.S_ISDIR(entry.mode)]
            targets = [f"{path}/{name}" for name in names]
            for target in targets:
                self._make_parent(target)
            with ThreadPoolExecutor(8) as uploads:
                list(uploads.map(self._files.put_file, (str(draft / n) for n in names), targets))
        self.discard(draft)

    @contextlib.contextmanager
    def reading(self, key: str, unneeded: str | None = None) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._staging) as folder:
            if not (names := [entry.name for entry in self.entries(key)]):
                raise FileNotFoundError(self.locate(key))
            names = [name for name in names if not fnmatch.fnmatchcase(name, unneeded or "")]
            for name in names:
                Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            with self._remote_path(key) as path, ThreadPoolExecutor(8) as downloads:
                sources, targets = ([f"{top}/{n}" for n in names] for top in (path, folder))
                list(downloads.map(self._files.get_file, sources, targets))
            yield Path(folder)
