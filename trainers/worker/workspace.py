"""The folder that a trial works in: the user's code, with the inputs linked in."""

import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from rungway import archive
from rungway.trainers.errors import LoadError


class Workspace:
    """Each job finds it as new. Undoing the last job's changes is much quicker than copying."""

    def __init__(self, scratch: Path, code: bytes | None, inputs: Mapping[str, str]) -> None:
        self.folder = scratch / "work"
        self._code = code
        self._clean: dict[str, tuple[int, ...]] = {}
        self._inputs = {
            name: _locate(name, source, scratch / "inputs") for name, source in inputs.items()
        }
        self._build()

    def reset(self) -> None:
        found = dict(_scan(str(self.folder))) if self.folder.is_dir() else None
        if found is None or any(found.get(path) != mark for path, mark in self._clean.items()):
            self._build()
        else:
            for path in sorted(found.keys() - self._clean.keys()):
                _remove(path)
        os.chdir(self.folder)

    def keep(self) -> None:
        """Make the present state the clean one, as importing the code may have made folders."""
        self._clean = dict(_scan(str(self.folder)))

    def _build(self) -> None:
        _remove(str(self.folder))
        self.folder.mkdir()
        if self._code:
            archive.unpack(self._code, self.folder)
        for name, source in self._inputs.items():
            _remove(str(self.folder / name))
            (self.folder / name).symlink_to(source)
        self.keep()


def _scan(folder: str) -> Iterator[tuple[str, tuple[int, ...]]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False):
                status = entry.stat(follow_symlinks=False)
                yield entry.path, (status.st_ctime_ns, status.st_size)
            elif entry.name != "__pycache__":
                yield entry.path, ()
                yield from _scan(entry.path)


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def _locate(name: str, source: str, downloads: Path) -> Path:
    source = source.removeprefix("file://")
    if "://" not in source:
        if not os.path.exists(source):
            raise LoadError(f"inputs.{name}: {source} does not exist on the worker")
        return Path(source)
    downloads.mkdir(exist_ok=True)
    try:
        _download(source, downloads / name)
    except (OSError, ValueError, ImportError) as error:
        raise LoadError(f"inputs.{name}: cannot fetch {source}: {error}") from None
    return downloads / name


def _download(url: str, target: Path) -> None:
    # Both are slow to import, and few trials need them.
    if url.startswith(("http://", "https://")):
        import urllib.request

        urllib.request.urlretrieve(url, target)
    else:
        import fsspec

        files, path = fsspec.url_to_fs(url)
        files.get(path, str(target), recursive=True)
