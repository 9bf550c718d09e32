"""Copying a trial's files into a checkpoint, and back out as they were.

The checkpoint holds plain copies, which any tool can read. Where those would lose something, such
as a link or the place that a file came from, an index says the rest. docs/reference/checkpoints.md
has its format.
"""

import contextlib
import json
import os
import shutil
import stat
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from rungway.common.checksums import CHECKSUMS
from rungway.common.storage import FILE_INDEX

_CLASHING = "outputs"

FileLocation = Literal["checkpoint_dir", "outputs", "framework"]
"""The last two lie in the working folder. `framework` is what a framework needs to resume."""


class FileEntry(NamedTuple):
    place: FileLocation
    name: str
    stored: str
    """Its path within the checkpoint."""
    mode: int
    modified_ns: int
    link: str | None


def names_in(folder: Path, prefix: str = "") -> Iterator[str]:
    """Yield every file, link and folder below a folder, each folder before its content."""
    with os.scandir(folder / prefix) as found:
        entries = sorted(found, key=lambda entry: entry.name)
    for entry in entries:
        yield prefix + entry.name
        if entry.is_dir(follow_symlinks=False):
            yield from names_in(folder, f"{prefix}{entry.name}/")


def store_files(
    target: Path,
    sources: Iterable[tuple[FileLocation, Path, list[str]]],
    reserved: Collection[str],
    root: Path,
    is_remote: bool,
) -> None:
    """Copy files into a checkpoint, and write the index if it needs one.

    Each source has names below a folder. `root` is the trial's folder, which links may point into.
    """
    entries, taken, is_plain = [], set(reserved), not is_remote
    for place, folder, names in sources:
        tops = {name.partition("/")[0] for name in names}
        clashing = set() if place == "checkpoint_dir" else tops & taken
        if place == "checkpoint_dir":
            taken |= tops
        for name in names:
            stored = f"{_CLASHING}/{name}" if name.partition("/")[0] in clashing else name
            with contextlib.suppress(FileNotFoundError):  # A running program may remove it.
                status = (folder / name).lstat()
                link = os.readlink(folder / name) if stat.S_ISLNK(status.st_mode) else None
                if _copy(folder / name, target / stored, status):
                    is_plain &= place == "checkpoint_dir" and link is None
                    is_plain &= (
                        link is not None or (target / stored).stat().st_mode == status.st_mode
                    )
                    entries.append(
                        FileEntry(place, name, stored, status.st_mode, status.st_mtime_ns, link)
                    )
    for entry in reversed(entries):
        if entry.link is None:
            os.utime(target / entry.stored, ns=(entry.modified_ns, entry.modified_ns))
    if entries and not is_plain:
        (target / FILE_INDEX).write_text(json.dumps({"root": str(root), "entries": entries}))


def _copy(source: Path, target: Path, status: os.stat_result) -> bool:
    """Copy a file, make a folder, or copy what a link leads to. Sockets and pipes are left out."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if stat.S_ISDIR(status.st_mode):
        target.mkdir(exist_ok=True)
    elif source.is_file():
        shutil.copyfile(source, target)
    elif source.is_dir() and not source.parent.resolve().is_relative_to(source.resolve()):
        for name in names_in(source):
            if not (source / name).is_symlink() or (source / name).is_file():
                _copy(source / name, target / name, (source / name).stat())
    else:
        return stat.S_ISLNK(status.st_mode)
    return True


class StoredFiles:
    """The trial's own files in an open checkpoint."""

    def __init__(self, folder: Path, reserved: Collection[str] = ()) -> None:
        self._folder, self._root = folder, None
        if (folder / FILE_INDEX).exists():
            index = json.loads((folder / FILE_INDEX).read_bytes())
            self._root = index["root"]
            self._entries = [FileEntry(*entry) for entry in index["entries"]]
            return
        reserved = {*reserved, CHECKSUMS}
        own = [name for name in names_in(folder) if name.partition("/")[0] not in reserved]
        self._entries = [
            FileEntry("checkpoint_dir", name, name, status.st_mode, status.st_mtime_ns, None)
            for name, status in ((name, (folder / name).stat()) for name in own)
        ]

    def files(self, place: FileLocation) -> Mapping[str, Path]:
        """Map each plain file's name to its stored copy."""
        own = (entry for entry in self._entries if entry.place == place)
        return {e.name: self._folder / e.stored for e in own if stat.S_ISREG(e.mode)}

    def has(self, place: FileLocation) -> bool:
        return any(entry.place == place for entry in self._entries)

    def restore(self, place: FileLocation, target: Path, root: Path) -> None:
        entries = [entry for entry in self._entries if entry.place == place]
        for entry in entries:
            path = target / entry.name
            path.parent.mkdir(parents=True, exist_ok=True)
            if entry.link is not None:
                path.unlink(missing_ok=True)
                path.symlink_to(relocated(entry.link, {str(self._root): str(root)}))
            elif stat.S_ISDIR(entry.mode):
                path.mkdir(exist_ok=True)
            else:
                shutil.copyfile(self._folder / entry.stored, path)
                path.chmod(stat.S_IMODE(entry.mode))
        for entry in reversed(entries):
            path, copy = target / entry.name, self._folder / entry.stored
            if entry.link is None:
                os.utime(path, ns=(entry.modified_ns, entry.modified_ns))
            elif copy.exists() and not path.exists():  # What it led to was not kept.
                path.unlink()
                (shutil.copytree if copy.is_dir() else shutil.copyfile)(copy, path)


def relocated(path: str, moves: Mapping[str, str]) -> str:
    """Return the path, with a leading folder that has moved replaced by its new place."""
    for old, new in moves.items():
        if path == old or path.startswith(old + os.sep):
            return new + path.removeprefix(old)
    return path
