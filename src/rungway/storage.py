"""Where code archives and checkpoints live: a folder, or any fsspec URL."""

import contextlib
import os
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path


def code_key(digest: str) -> str:
    return f"code/{digest}"


def checkpoint_key(experiment: str, name: str = "") -> str:
    return f"checkpoints/{experiment}/{name}".rstrip("/")


def checkpoint_prefix(trial: int, attempt: int) -> str:
    """Each attempt writes under names of its own, so a stale one can overwrite nothing."""
    return f"trial{trial}-attempt{attempt}-"


class Storage(ABC):
    """Files and folders by key. A file is durable once written, and a folder after `sync`."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")

    def locate(self, key: str) -> str:
        return f"{self.url}/{key}"

    @abstractmethod
    def write(self, key: str, content: bytes) -> None: ...

    @abstractmethod
    def read(self, key: str) -> bytes: ...

    @abstractmethod
    def exists(self, key: str) -> bool: ...

    @abstractmethod
    def names(self, key: str) -> list[str]:
        """The entries of a folder; none if it is absent."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Remove a folder, if it is there."""

    @abstractmethod
    def writing(self, key: str) -> AbstractContextManager[Path]:
        """An empty local folder, whose content is stored under `key` when the block ends."""

    def sync(self) -> None:  # noqa: B027 (an upload is durable when it ends)
        """Make the folders written so far durable. Another thread may be writing more."""

    @abstractmethod
    def reading(self, key: str) -> AbstractContextManager[Path]:
        """A local folder with the content of `key`, which must not be changed."""


def open_storage(url: str) -> Storage:
    path = url.removeprefix("file://")
    return _Remote(url) if "://" in path else _Folder(os.path.abspath(path))


def _sync(path: str | Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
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
        path = Path(self.locate(key))
        _make_durably(path.parent)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(content)
        _sync(file.name)
        os.replace(file.name, path)
        _sync(path.parent)

    def read(self, key: str) -> bytes:
        return Path(self.locate(key)).read_bytes()

    def exists(self, key: str) -> bool:
        return os.path.exists(self.locate(key))

    def names(self, key: str) -> list[str]:
        return os.listdir(self.locate(key)) if self.exists(key) else []

    def delete(self, key: str) -> None:
        shutil.rmtree(self.locate(key), ignore_errors=True)

    @contextlib.contextmanager
    def writing(self, key: str) -> Iterator[Path]:
        # No rename is needed: a checkpoint exists only once the database names it.
        folder = Path(self.locate(key))
        _make_durably(folder.parent)
        folder.mkdir()
        try:
            yield folder
        except BaseException:
            self.delete(key)
            raise
        self._unsynced.append(str(folder))

    def sync(self) -> None:
        folders = [self._unsynced.popleft() for _ in range(len(self._unsynced))]
        files, parents = [], {os.path.dirname(folder) for folder in folders}
        for folder in folders:
            for parent, _, names in os.walk(folder):
                parents.add(parent)
                files += [os.path.join(parent, name) for name in names]
        list(self._syncers.map(_sync, [*files, *parents]))

    @contextlib.contextmanager
    def reading(self, key: str) -> Iterator[Path]:
        if not self.exists(key):
            raise FileNotFoundError(self.locate(key))
        yield Path(self.locate(key))


class _Remote(Storage):
    def __init__(self, url: str) -> None:
        import fsspec  # Slow to import, and a folder needs none of it.

        super().__init__(url)
        self._files, self._root = fsspec.url_to_fs(self.url, use_listings_cache=False)

    def write(self, key: str, content: bytes) -> None:
        self._files.pipe_file(f"{self._root}/{key}", content)

    def read(self, key: str) -> bytes:
        return bytes(self._files.cat_file(f"{self._root}/{key}"))

    def exists(self, key: str) -> bool:
        return bool(self._files.exists(f"{self._root}/{key}"))

    def names(self, key: str) -> list[str]:
        paths = self._files.ls(f"{self._root}/{key}", detail=False) if self.exists(key) else []
        return [path.rstrip("/").rpartition("/")[2] for path in paths]

    def delete(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._files.rm(f"{self._root}/{key}", recursive=True)

    @contextlib.contextmanager
    def writing(self, key: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as folder:
            yield Path(folder)
            self._files.put(f"{folder}/", f"{self._root}/{key}", recursive=True)

    @contextlib.contextmanager
    def reading(self, key: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as folder:
            self._files.get(f"{self._root}/{key}/", folder, recursive=True)
            yield Path(folder)
