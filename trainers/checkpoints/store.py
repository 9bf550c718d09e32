"""A checkpoint is a folder: the trial's own files, a file per tracked object, and a manifest.

The manifest is a stored format; docs/reference/checkpoints.md describes it.
"""

import contextlib
import functools
import importlib
import io
import operator
import os
import pickle
import shutil
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import IO, Any

from rungway.common import frozen_tensors, sharded_tensors, size_limits
from rungway.common.protocol import Checkpoint, Job
from rungway.common.storage import Storage, checkpoint_key, checkpoint_prefix
from rungway.trainers.checkpoints import devices
from rungway.trainers.checkpoints.file_index import INDEX, StoredFiles, relocated
from rungway.trainers.checkpoints.files import TrialFiles
from rungway.trainers.checkpoints.frozen_weights import (
    FrozenWeights,
    SplittingWriter,
    move_to_parts,
)
from rungway.trainers.checkpoints.inheritance import Settings
from rungway.trainers.common import randomness

MANIFEST = ".rungway.pkl"
_FORMAT = 3


def checkpoint_name(job: Job, step: int) -> str:
    return f"{checkpoint_prefix(job['trial'], job['attempt'])}step{step}"


class WrittenByRanks(ABC):
    """Stands on rank 0 for a state whose tensors the ranks write themselves."""

    @abstractmethod
    def write(self, path: Path, checkpoint: str) -> sharded_tensors.Index:
        """Write the state's structure to `path`, and return the index of its tensors."""


class SafetensorsState(dict[str, Any]):
    """Tensors that are saved as `file`, with the text files `beside` it, for another library."""

    def __init__(self, tensors: Mapping[str, Any], file: str, beside: Mapping[str, str]) -> None:
        super().__init__(tensors)
        self.file, self.beside = file, beside

    def write(self, folder: Path) -> None:
        from safetensors.torch import save

        on_host = {name: tensor.cpu().contiguous() for name, tensor in self.items()}
        (folder / self.file).write_bytes(save(on_host, {"format": "pt"}))
        for name, text in self.beside.items():
            (folder / name).write_text(text)


class Checkpoints:
    """One experiment's part of the storage."""

    def __init__(
        self,
        storage: Storage,
        experiment: str,
        retry: Callable[[Callable[[], Any]], Any] = operator.call,
    ) -> None:
        """`retry` runs each read and write. On a worker it waits out a full disk or an outage."""
        self._storage = storage
        self.experiment = experiment
        self._retry = retry
        self._shared: set[str] = set()  # the frozen tensors that are known to be stored

    @property
    def is_remote(self) -> bool:
        return self._storage.is_remote

    def save_state(
        self,
        job: Job,
        step: int,
        states: Mapping[str, Any],
        extras: Mapping[str, Any],
        files: TrialFiles | None = None,
        weights: FrozenWeights | None = None,
        adds_frozen: bool = True,
    ) -> Checkpoint:
        """Save tracked objects. `extras` go into the manifest, unless they are empty.

        Without `adds_frozen`, only those frozen weights are shared that are stored already.
        """
        torch = sys.modules.get("torch")
        names = {name: f"{name}.pt" if torch else f"{name}.pkl" for name in states}
        foreign = {n: state for n, state in states.items() if isinstance(state, SafetensorsState)}
        names |= {name: state.file for name, state in foreign.items()}
        for name, file in names.items():
            if files and files.has_own_files and (files.checkpoint_dir / file).exists():
                raise ValueError(f"{file} in checkpoint_dir clashes with track({name}=...)")
        share = functools.partial(self._share, may_add=adds_frozen)
        sharded = {name for name, state in states.items() if isinstance(state, WrittenByRanks)}

        def write(folder: Path) -> None:
            if files:
                files.store(
                    folder, [MANIFEST, frozen_tensors.PARTS, *names.values()], self.is_remote
                )
            placements = {}
            where = self._storage.url, self.experiment, checkpoint_name(job, step)
            for name, state in states.items():
                if name in foreign:
                    state.write(folder)
                    continue
                if name in sharded:
                    index = state.write(folder / names[name], checkpoint_name(job, step))
                    move_to_parts(folder / names[name], index, *where)
                    continue
                with _EagerFile(io.FileIO(path := folder / names[name], "w")) as file:
                    splitter = (
                        SplittingWriter(file, weights, share) if weights and weights.sizes else None
                    )
                    if not torch:
                        pickle.dump(state, file)
                    elif placement := devices.save(state, splitter or file):
                        placements[name] = placement
                if splitter and splitter.gaps:
                    move_to_parts(path, splitter.gaps, *where)
            # One that holds nothing of a later format stays readable by older workers and programs.
            is_new = not {INDEX, frozen_tensors.PARTS}.isdisjoint(os.listdir(folder))
            version = _FORMAT if sharded or foreign else 2 if is_new else 1
            manifest: dict[str, Any] = {"format": version, "objects": names}
            manifest |= {key: value for key, value in extras.items() if value}
            if placements:
                manifest["devices"] = placements
            manifest["random"] = extras.get("random") or randomness.capture()
            (folder / MANIFEST).write_bytes(devices.dumps(manifest))

        return self.save(job, step, write)

    def add_shards(self, checkpoint: str, name: str, write: Callable[[IO[bytes]], None]) -> None:
        """Add a rank's file to a checkpoint that rank 0 has saved. It is durable on return."""
        key = f"{checkpoint_key(self.experiment, checkpoint)}/{frozen_tensors.PARTS}/{name}"

        def add() -> None:
            with self._storage.replacing(key) as file:
                write(file)

        self._retry(add)

    def load_shards(self, folder: Path, name: str) -> Any:
        """Return the state in a file of an open checkpoint lazily, or None if it has no shards."""
        if (index := frozen_tensors.shard_index(folder, name)) is None:
            return None
        from rungway.trainers.checkpoints.shard_files import load_lazily  # It imports torch.

        read = frozen_tensors.shard_reader(self._storage, self.experiment, folder, index)
        structure = (folder / frozen_tensors.PARTS / name).read_bytes()
        return load_lazily(index, structure, lambda *at: self._retry(lambda: read(*at)))

    def _share(self, digest: str, content: Any, may_add: bool) -> bool:
        key = frozen_tensors.tensor_key(self.experiment, digest)
        if digest not in self._shared and not self._storage.exists(key):
            if not may_add:
                return False
            self._storage.write(key, bytes(content))
        self._shared.add(digest)
        return True

    def copy_whole(self, folder: Path, target: Path) -> None:
        """Copy an open checkpoint, with the frozen weights that it left out."""
        shutil.copytree(
            folder, target, ignore=lambda *_: [frozen_tensors.PARTS], dirs_exist_ok=True
        )
        for name in frozen_tensors.split_files(folder):
            with (target / name).open("wb") as file:
                frozen_tensors.assemble(self._storage, self.experiment, folder, name, file)
        for name, text in frozen_tensors.files_beside(folder).items():
            (target / name).write_text(text)

    def load_split(self, folder: Path, name: str, placement: devices.Placement | None) -> Any:
        """Load a file of an open checkpoint, with the frozen weights that it left out."""
        with tempfile.TemporaryFile() as file:

            def assemble() -> None:
                file.truncate(file.seek(0))
                frozen_tensors.assemble(self._storage, self.experiment, folder, name, file)

            self._retry(assemble)
            file.seek(0)
            return devices.load(file, placement)

    def save(self, job: Job, step: int, write: Callable[[Path], object]) -> Checkpoint:
        saved: Checkpoint = self._retry(lambda: self._write(job, step, write))
        return saved

    def _write(self, job: Job, step: int, write: Callable[[Path], object]) -> Checkpoint:
        name = checkpoint_name(job, step)
        with self._storage.writing(checkpoint_key(self.experiment, name)) as folder:
            write(folder)
            size = _bytes_in(folder)
        return Checkpoint(name=name, size=size)

    @contextlib.contextmanager
    def open(self, name: str) -> Iterator[Path]:
        key = checkpoint_key(self.experiment, name)
        with contextlib.ExitStack() as cleanup:
            # Each rank reads only its own part of the shards.
            reading = functools.partial(self._storage.reading, key, frozen_tensors.SHARDS)
            yield self._retry(lambda: cleanup.enter_context(reading()))


def _bytes_in(folder: Path | str) -> int:
    with os.scandir(folder) as entries:
        return sum(_bytes_in(e.path) if e.is_dir() else e.stat().st_size for e in entries)


class _EagerFile(io.BufferedWriter):
    """Sends each large tensor on to the disk while the next one is being copied."""

    def write(self, data: Any) -> int:
        count = super().write(data)
        if count >= 256 * size_limits.KIB and sys.platform == "linux":
            # On pages that are not yet written, this advice starts the write.
            os.posix_fadvise(self.fileno(), self.tell() - count, 0, os.POSIX_FADV_DONTNEED)
        return count


class SavedState:
    """A checkpoint, opened to resume from."""

    attributes: bytes | None = None
    validations: Any = None
    """The history and the latest of a `Validations`."""
    _is_stored = False  # A subclass that keeps states in memory has them on their devices.

    def __init__(self, folder: Path, rank: int = 0, source: Checkpoints | None = None) -> None:
        """`source` has the frozen weights, which a downloaded copy holds itself."""
        self._folder, self._source, self._is_stored = folder, source, True
        # In older checkpoints, the other ranks' states name their GPUs.
        manifest = devices.loads((folder / MANIFEST).read_bytes(), onto_gpu=rank > 0)
        if manifest["format"] > _FORMAT:
            raise ValueError("a newer Rungway wrote this checkpoint; upgrade the workers")
        self.objects: dict[str, str] = manifest["objects"]
        # A rank that the saving gang did not have starts from rank 0's state.
        own = dict(enumerate(manifest.get("ranks", []), start=1)).get(rank, {})
        self.random: dict[str, Any] = own.get("random", manifest["random"])
        self.attributes = own.get("attributes", manifest.get("attributes"))
        self.validations = manifest.get("validations")
        self._own_objects: dict[str, Any] = own.get("objects", {})
        self._own_placements: dict[str, devices.Placement] = own.get("devices", {})
        self._own_entries: dict[str, bytes] = own.get("entries", {})
        self._placements: dict[str, devices.Placement] = manifest.get("devices", {})
        self._folders: list[str] = manifest.get("folders", [])
        self.built: dict[str, Settings] = manifest.get("built", {})

    def load(self, name: str) -> Any:
        """Return an object's state, on the host."""
        return self._load(name, onto_gpu=False)

    def load_to_devices(self, name: str) -> Any:
        """Return an object's state, with what was on a GPU on this process's, if it has one."""
        return self._load(name, onto_gpu=True) if self._is_stored else self.load(name)

    def load_lazily(self, name: str) -> Any:
        """Return an object's state with its tensors unread, or None unless it is in shards."""
        source = self._source if self._is_stored else None
        if not source or (state := source.load_shards(self._folder, self.objects[name])) is None:
            return None
        if name in self._own_entries:
            state.update(devices.load(io.BytesIO(self._own_entries[name])))
        return state

    def _load(self, name: str, onto_gpu: bool) -> Any:
        if name in self._own_placements:
            file = io.BytesIO(self._own_objects[name])
            return devices.load(file, self._own_placements[name] if onto_gpu else None)
        if name in self._own_objects:
            return self._own_objects[name]
        path = self._folder / self.objects[name]
        if path.suffix == ".pkl":
            return pickle.loads(path.read_bytes())
        if path.suffix == ".safetensors":
            return importlib.import_module("safetensors.torch").load(path.read_bytes())
        placement = self._placements.get(name, {}) if onto_gpu else None
        if self._source and path.name in frozen_tensors.split_files(self._folder):
            return self._source.load_split(self._folder, path.name, placement)
        return devices.load(path, placement)

    @property
    def files(self) -> StoredFiles | None:
        return StoredFiles(self._folder, [MANIFEST, frozen_tensors.PARTS, *self.objects.values()])

    def relocate(self, state: Any, folders: list[str]) -> Any:
        """Rewrite the paths in a state to these folders, if it was saved in others.

        That happens to a clone, and to a trial that has moved to a node with another TMPDIR.
        """
        moves = {old: new for old, new in zip(self._folders, folders, strict=False) if old != new}
        return _relocate(state, moves) if moves else state


def _relocate(state: Any, moves: Mapping[str, str]) -> Any:
    if type(state) is str:
        return relocated(state, moves)
    if isinstance(state, PurePath):
        return type(state)(relocated(str(state), moves))
    if type(state) is dict:
        return {_relocate(key, moves): _relocate(value, moves) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(_relocate(item, moves) for item in state)
    return state
