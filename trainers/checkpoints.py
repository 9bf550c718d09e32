"""A checkpoint is a folder: the trial's own files, a file per tracked object, and a manifest.

The manifest is a stored format; docs/trials.md describes it.
"""

import contextlib
import io
import operator
import os
import pickle
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rungway import caps
from rungway.protocol import Checkpoint, Job
from rungway.storage import Storage, checkpoint_key, checkpoint_prefix
from rungway.trainers import randomness
from rungway.trainers.inheritance import Settings

MANIFEST = ".rungway.pkl"
_FORMAT = 1


def checkpoint_name(job: Job, step: int) -> str:
    return f"{checkpoint_prefix(job['trial'], job['attempt'])}step{step}"


class Checkpoints:
    """One experiment's part of the storage."""

    def __init__(
        self,
        storage: Storage,
        experiment: str,
        insist: Callable[[Callable[[], Any]], Any] = operator.call,
    ) -> None:
        """`insist` runs each read and write. A worker's waits out a full disk or an outage."""
        self._storage = storage
        self.experiment = experiment
        self._insist = insist

    def save(self, job: Job, step: int, write: Callable[[Path], object]) -> Checkpoint:
        saved: Checkpoint = self._insist(lambda: self._write(job, step, write))
        return saved

    def _write(self, job: Job, step: int, write: Callable[[Path], object]) -> Checkpoint:
        name = checkpoint_name(job, step)
        with self._storage.writing(checkpoint_key(self.experiment, name)) as folder:
            write(folder)
            size = sum(
                os.path.getsize(os.path.join(parent, file))
                for parent, _, files in os.walk(folder)
                for file in files
            )
        return Checkpoint(name=name, size=size)

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[Path]:
        key = checkpoint_key(self.experiment, name)
        with contextlib.ExitStack() as cleanup:
            yield self._insist(lambda: cleanup.enter_context(self._storage.reading(key)))


def copy_files(source: Path, target: Path, skip: frozenset[str] = frozenset()) -> None:
    for entry in os.scandir(source):
        if entry.name not in skip:
            copy = shutil.copytree if entry.is_dir() else shutil.copyfile
            copy(entry.path, target / entry.name)


class _EagerFile(io.BufferedWriter):
    """Sends each large tensor on to the disk while the next one is being copied."""

    def write(self, data: Any) -> int:
        count = super().write(data)
        if count >= 256 * caps.KIB and sys.platform == "linux":
            # On pages that are not yet written, this advice starts the write.
            os.posix_fadvise(self.fileno(), self.tell() - count, 0, os.POSIX_FADV_DONTNEED)
        return count


def write_state(
    folder: Path, states: Mapping[str, Any], own_files: Path | None, extras: Mapping[str, Any]
) -> None:
    """`extras` go into the manifest, unless they are empty."""
    if own_files:
        copy_files(own_files, folder)
    torch = sys.modules.get("torch")
    files = {name: f"{name}.pt" if torch else f"{name}.pkl" for name in states}
    for name, state in states.items():
        if own_files and (own_files / files[name]).exists():
            raise ValueError(f"{files[name]} in checkpoint_dir clashes with track({name}=...)")
        with _EagerFile(io.FileIO(folder / files[name], "w")) as file:
            (torch.save if torch else pickle.dump)(state, file)
    manifest: dict[str, Any] = {"format": _FORMAT, "objects": files}
    manifest |= {key: value for key, value in extras.items() if value}
    manifest["random"] = extras.get("random") or randomness.capture()
    (folder / MANIFEST).write_bytes(pickle.dumps(manifest))


class SavedState:
    """A checkpoint, opened to resume from."""

    def __init__(self, folder: Path, rank: int = 0) -> None:
        self._folder = folder
        manifest = pickle.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] > _FORMAT:
            raise ValueError("a newer Rungway wrote this checkpoint; upgrade the workers")
        self.objects: dict[str, str] = manifest["objects"]
        # A rank that the saving gang did not have starts from rank 0's state.
        own = dict(enumerate(manifest.get("ranks", []), start=1)).get(rank, {})
        self.random: dict[str, Any] = own.get("random", manifest["random"])
        self._own_objects: dict[str, Any] = own.get("objects", {})
        self.built: dict[str, Settings] = manifest.get("built", {})

    def load(self, name: str) -> Any:
        if name in self._own_objects:
            return self._own_objects[name]
        path = self._folder / self.objects[name]
        if path.suffix == ".pkl":
            return pickle.loads(path.read_bytes())
        import torch

        # The trial's own code wrote this file, so it may hold more than tensors.
        return torch.load(path, map_location="cpu", weights_only=False)

    @property
    def _ours(self) -> frozenset[str]:
        return frozenset([MANIFEST, *self.objects.values()])

    @property
    def has_own_files(self) -> bool:
        return not self._ours.issuperset(os.listdir(self._folder))

    def copy_own_files(self, target: Path) -> None:
        copy_files(self._folder, target, skip=self._ours)
