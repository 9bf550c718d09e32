"""The files of a running trial: its `checkpoint_dir`, its `outputs`, and those that are lost."""

import contextlib
import functools
import gc
import io
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rungway.common import size_limits
from rungway.common.storage import entries_in
from rungway.trainers.checkpoints.file_index import FileLocation, StoredFiles, names_in, store_files
from rungway.trainers.process.workspace import Workspace

_MOST_NAMED = 8
_REMADE = (".venv", ".cache", ".ruff_cache", ".pytest_cache", "uv.lock")  # Tools make them anew.
_EVENT_WRITERS = ("SummaryWriter", "EventFileWriter")


class TrialFiles:
    """Saves and restores a trial's files.

    Without a workspace, as in a pack, a trial has only its `checkpoint_dir`.
    """

    def __init__(self, scratch: Path, workspace: Workspace | None, outputs: Sequence[str]) -> None:
        self.root = workspace.root if workspace else scratch
        self.working_folder = self.root / "work" if workspace else Path.cwd()
        self.aliases = [str(self.root), *([str(workspace.home)] if workspace else [])]
        """The paths that lead to `root`. Imported modules know the worker's own."""
        self.framework_files: Callable[[], Iterable[str | os.PathLike[str]]] = list
        """Gives the files of the working folder that a framework needs in order to go on."""
        self._workspace = workspace
        self._outputs = tuple(outputs)
        self._stored: StoredFiles | None = None
        self._checkpoint_dir: Path | None = None

    @property
    def checkpoint_dir(self) -> Path:
        if self._checkpoint_dir is None:
            self._checkpoint_dir = self.root / "checkpoint"
            shutil.rmtree(self._checkpoint_dir, ignore_errors=True)
            self._checkpoint_dir.mkdir()
        return self._checkpoint_dir

    @property
    def has_own_files(self) -> bool:
        """Whether `checkpoint_dir` holds any files."""
        return self._checkpoint_dir is not None and any(self._checkpoint_dir.iterdir())

    @property
    def has_outputs(self) -> bool:
        return bool(self._outputs and self._output_names())

    @property
    def size(self) -> int:
        """The bytes of `checkpoint_dir` and the outputs."""
        own = entries_in(self._checkpoint_dir) if self._checkpoint_dir else []
        total = sum(entry.size for entry in own)
        for name in self._output_names():
            with contextlib.suppress(FileNotFoundError):  # A running program may remove it.
                total += (self.working_folder / name).stat().st_size
        return total

    def restore(self, stored: StoredFiles) -> None:
        self._stored = stored
        if stored.has("checkpoint_dir"):
            stored.restore("checkpoint_dir", self.checkpoint_dir, self.root)
        stored.restore("outputs", self.working_folder, self.root)

    def restore_framework_files(self) -> None:
        """Restore a framework's files.

        This comes late, since a set-up may expect to create their folder itself.
        """
        if self._stored:
            self._stored.restore("framework", self.working_folder, self.root)

    def restore_output(self, path: Path) -> bool:
        """Restore one output file again. Returns whether the checkpoint has it."""
        name = os.path.relpath(path.resolve(), self.working_folder)
        if copy := self._stored and self._stored.files("outputs").get(name):
            shutil.copyfile(copy, path)
        return bool(copy)

    def undo_truncation(self) -> None:
        """Put back the logs that the set-up has just emptied, by opening them for writing."""
        if self._stored is None:
            return
        places: dict[FileLocation, Path] = {"outputs": self.working_folder}
        places["checkpoint_dir"] = self.root / "checkpoint"
        cut = [
            (folder / name, copy)
            for place, folder in places.items()
            for name, copy in self._stored.files(place).items()
            if (folder / name).is_file() and (folder / name).stat().st_size < copy.stat().st_size
        ]
        writers = _flushed_writers() if cut else []
        for path, copy in cut:
            with copy.open("rb") as saved, path.open("r+b") as file:
                start = file.read(size_limits.MIB)
                if len(start) < size_limits.MIB and saved.read(len(start)) == start:
                    shutil.copyfileobj(saved, file)
                    file.flush()
                    _seek_to_end(writers, path)

    def store(self, target: Path, reserved: Collection[str], is_remote: bool) -> None:
        """Copy the files into a checkpoint, whose `reserved` names are taken."""
        own, needed = self._checkpoint_dir, self._framework_names()
        if not (own or self._outputs or needed):
            return
        _flushed_writers()
        outputs = self._output_names()
        sources: list[tuple[FileLocation, Path, list[str]]] = [
            ("checkpoint_dir", own or self.root, list(names_in(own)) if own else []),
            ("outputs", self.working_folder, outputs),
            ("framework", self.working_folder, sorted(needed - {*outputs})),
        ]
        store_files(target, sources, reserved, self.root, is_remote)

    def lost_files_warning(self) -> str | None:
        """Return a warning about any files that the job wrote and no checkpoint keeps."""
        if not (self._workspace and (written := self._workspace.changes())):
            return None
        kept = {*self._outputs_among(written), *self._framework_names()}
        lost = {
            "".join(name.partition("/")[:2])
            for name in written
            if name not in kept and not (self.working_folder / name).is_dir()
        }
        if not (names := sorted(name for name in lost if name.rstrip("/") not in _REMADE)):
            return None
        listed = ", ".join(names[:_MOST_NAMED]) + ", and more" * (len(names) > _MOST_NAMED)
        return (
            f"trials write files that are thrown away at a pause and at their end: {listed}. "
            "To keep them, list them under `outputs`"
        )

    def _output_names(self) -> list[str]:
        if not (self._outputs and self._workspace):
            return []
        return self._outputs_among(self._workspace.changes())

    def _outputs_among(self, written: list[str]) -> list[str]:
        if not self._outputs:
            return []
        patterns, folder = _patterns(self._outputs), self.working_folder
        return [n for n in written if patterns.match_file(n + "/" * (folder / n).is_dir())]

    def _framework_names(self) -> set[str]:
        names = set()
        for path in map(Path, self.framework_files() if self._workspace else ()):
            located = path.parent.resolve() / path.name
            if os.path.lexists(located) and located.is_relative_to(self.working_folder):
                names.add(located.relative_to(self.working_folder).as_posix())
        return names

    def is_private(self, path: str | os.PathLike[str]) -> bool:
        """Whether a path lies in the trial's own folders, where no other trial writes."""
        located = Path(path).resolve()
        return any(map(located.is_relative_to, (self.root, self.working_folder)))


@functools.cache
def _patterns(outputs: tuple[str, ...]) -> Any:
    from pathspec import GitIgnoreSpec  # Only a spec with outputs pays for this import.

    # As in a shell, ./runs is the folder at the top.
    return GitIgnoreSpec.from_lines(p[1:] if p.startswith("./") else p for p in outputs)


def _flushed_writers() -> list[Any]:
    """Flush the open files and TensorBoard writers of this job, which would hold lines back."""
    writers = list(_open_writers())
    for writer in writers:
        with contextlib.suppress(OSError, ValueError):  # It is closed, or was never writable.
            writer.flush()
    return writers


def _open_writers() -> Iterator[Any]:
    for thing in gc.get_objects():
        kind = type(thing)
        if kind in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError):
                # Flushing a pipe or a socket could wait for ever.
                if thing.writable() and thing.seekable():
                    yield thing
        elif kind.__name__ in _EVENT_WRITERS:
            yield thing


def _seek_to_end(writers: Iterable[Any], path: Path) -> None:
    for writer in writers:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            if os.path.samestat(os.fstat(writer.fileno()), path.stat()):
                writer.seek(0, os.SEEK_END)
