"""The folder that a trial works in: the user's code, with the inputs linked in."""

import contextlib
import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from rungway.common import archive, size_limits
from rungway.common.storage import file_system_of
from rungway.trainers.common.errors import LoadError
from rungway.trainers.process.trial_folder import SPARE, TrialFolder

_Mark = tuple[int, ...]  # empty for a folder
_LARGEST_COPY = size_limits.MIB


class Workspace:
    """The working folder, which each job finds as new.

    Undoing the last job's changes is much quicker than copying the code again.
    """

    def __init__(
        self,
        scratch: Path,
        code: bytes | None,
        inputs: Mapping[str, str],
        shared: Path | None = None,
    ) -> None:
        """Unpack the code and link the inputs.

        `shared` is the folder that the experiment's workers share on this node.
        """
        self.home = self.root = scratch.resolve() / "trial"
        """`home` always leads to the trial's folder, and `root` is where that now lies."""
        self.folder = self.home / "work"
        self._checkpoint_dir = self.home / "checkpoint"
        self._code = code
        self._clean: dict[str, _Mark] = {}
        self._made: dict[str, bytes] = {}  # small files that importing the code has written
        self._prepared: dict[str, Path] = {}
        self.shared = shared = (shared or scratch).resolve()
        with _locked(shared / "lock"):
            self._inputs = {
                name: _locate(name, source, shared / "inputs") for name, source in inputs.items()
            }
            if not (shared / SPARE).exists():
                self._fill((draft := Path(tempfile.mkdtemp(dir=shared))) / "work")
                draft.rename(shared / SPARE)
        self._fill(self.folder)
        self._clean = dict(_scan(self.folder))
        self._trial_folder = TrialFolder(self.home, shared)

    @contextlib.contextmanager
    def for_trial(self, number: int, rank: int = 0) -> Iterator[None]:
        """Reset the folder, and move it to the trial's own path while the block runs."""
        self.reset()
        try:
            with self._trial_folder.moved(number, rank) as self.root:
                yield
        finally:
            self.root = self.home

    def reset(self) -> None:
        _remove(self._checkpoint_dir)
        found = dict(_scan(self.folder)) if self.folder.is_dir() else {}
        for name in sorted(found.keys() - self._clean.keys()):
            _remove(self.folder / name)
        if changed := [name for name, mark in self._clean.items() if found.get(name) != mark]:
            self._repair(changed)
        if not found:
            self.folder.mkdir(exist_ok=True)
        os.chdir(self.folder)

    def link(self, name: str, target: Path, is_fixed: bool) -> None:
        """Make a preparation step's result an input. One that `is_fixed` serves every trial."""
        if self._prepared.get(name) != target:
            self._prepared[name] = target
            self._link_prepared()
        if is_fixed:
            with contextlib.suppress(FileExistsError):
                (self.shared / SPARE / "work" / name).symlink_to(target)

    @contextlib.contextmanager
    def without_links(self) -> Iterator[None]:
        """Hide the steps' results from a step, as its own is not stored under their parameters."""
        self.reset()
        for name in self._prepared:
            _remove(self.folder / name)
        try:
            yield
        finally:
            self._link_prepared()
            self.reset()

    def _link_prepared(self) -> None:
        for name, target in self._prepared.items():
            _remove(link := self.folder / name)
            link.symlink_to(target)
            self._clean = {n: m for n, m in self._clean.items() if not n.startswith(f"{name}/")}
            self._clean[name] = _mark(link.lstat())

    def changes(self) -> list[str]:
        """List what this job has written or created, each folder before its content."""
        found = _scan(self.folder) if self.folder.is_dir() else ()
        return sorted(name for name, mark in found if self._clean.get(name) != mark)

    def keep(self) -> None:
        """Make the present state the clean one, as importing the code may have made files."""
        for path in (self.folder / name for name in self.changes()):
            if path.is_file() and not path.is_symlink() and path.stat().st_size <= _LARGEST_COPY:
                self._made[path.relative_to(self.folder).as_posix()] = path.read_bytes()
        self._clean = dict(_scan(self.folder))

    def _repair(self, changed: list[str]) -> None:
        for name in changed:
            path, is_folder = self.folder / name, self._clean[name] == ()
            if path.is_symlink() or path.is_dir() != is_folder:
                _remove(path)
            (path if is_folder else path.parent).mkdir(parents=True, exist_ok=True)
        if not self._made.keys() >= set(changed):
            self._fill(self.folder)
        for name, content in self._made.items():
            (self.folder / name).write_bytes(content)  # In place, as a module may hold it open.
        self._clean = dict(_scan(self.folder))

    def _fill(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        links = self._inputs | self._prepared
        for name in links:  # Otherwise code of that name would be written through the link.
            _remove(folder / name)
        if self._code:
            archive.unpack(self._code, folder)
        for name, source in links.items():
            _remove(folder / name)
            (folder / name).symlink_to(source)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _mark(status: os.stat_result) -> _Mark:
    return status.st_ctime_ns, status.st_size


def _scan(folder: str | Path, prefix: str = "") -> Iterator[tuple[str, _Mark]]:
    # A program that still runs may remove what has just been listed.
    with contextlib.suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir(follow_symlinks=False):
                with contextlib.suppress(FileNotFoundError):
                    yield prefix + entry.name, _mark(entry.stat(follow_symlinks=False))
            elif entry.name != "__pycache__":
                yield prefix + entry.name, ()
                yield from _scan(entry.path, f"{prefix}{entry.name}/")


def _remove(path: Path) -> None:
    if os.path.lexists(path):
        (shutil.rmtree if path.is_dir() and not path.is_symlink() else os.unlink)(path)


def _locate(name: str, source: str, downloads: Path) -> Path:
    source = source.removeprefix("file://")
    if "://" not in source:
        if not os.path.exists(source):
            raise LoadError(f"inputs.{name}: {source} does not exist on the worker")
        return Path(source)
    target = downloads / hashlib.sha256(source.encode()).hexdigest()[:16] / name
    if not target.exists():
        _remove(draft := downloads / "draft")
        draft.mkdir(parents=True)
        try:
            _download(source, draft / name)
        except Exception as error:  # Each store's client has errors of its own.
            raise LoadError(f"inputs.{name}: cannot fetch {source}: {error}") from None
        target.parent.mkdir(exist_ok=True)
        (draft / name).rename(target)
    return target


def _download(url: str, target: Path) -> None:
    if url.startswith(("http://", "https://")):
        import urllib.request  # It is slow to import, and few trials need it.

        urllib.request.urlretrieve(url, target)
    else:
        files, path = file_system_of(url)
        files.get(path, str(target), recursive=True)
