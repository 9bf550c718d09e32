"""Reads the tracked objects and the files of a checkpoint that a trial resumes from."""

import importlib
import io
import pickle
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from rungway.common import frozen_tensors, size_limits
from rungway.common.storage import SEGMENTS
from rungway.trainers.checkpoints import devices
from rungway.trainers.checkpoints.file_index import StoredFiles, relocated
from rungway.trainers.checkpoints.inheritance import Settings
from rungway.trainers.checkpoints.store import FORMAT, MANIFEST, Checkpoints


class SavedState:
    """A checkpoint, opened to resume from."""

    attributes: bytes | None = None
    validations: Any = None
    """The history and the latest of a `Validations`."""
    is_resumable = True
    _is_stored = False  # A subclass that keeps states in memory has them on their devices.

    def __init__(self, folder: Path, rank: int = 0, source: Checkpoints | None = None) -> None:
        """`source` has the frozen weights, which a downloaded copy holds itself."""
        self._folder, self._source, self._is_stored = folder, source, True
        # In older checkpoints, the other ranks' states name their GPUs.
        manifest = devices.loads((folder / MANIFEST).read_bytes(), onto_gpu=rank > 0)
        if manifest["format"] > FORMAT:
            raise ValueError("a newer Rungway wrote this checkpoint; upgrade the workers")
        self.objects: dict[str, str] = manifest["objects"]
        # A rank that the saving gang did not have starts from rank 0's state.
        own = dict(enumerate(manifest.get("ranks", []), start=1)).get(rank, {})
        self.random: dict[str, Any] = own.get("random", manifest["random"])
        self.attributes = own.get("attributes", manifest.get("attributes"))
        self.validations = manifest.get("validations")
        self.is_resumable = not manifest.get("is_final")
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

    def load_mapped(self, name: str) -> Any:
        """Return a large state with its tensors mapped from its file, or None for any other."""
        if not self._is_stored or name in self._own_objects:
            return None
        path = self._folder / self.objects[name]
        if self._source and path.name in frozen_tensors.split_files(self._folder):
            with self._source.assembled(self._folder, path.name) as whole:
                return _mapped(whole)
        is_large = path.suffix == ".pt" and path.stat().st_size >= size_limits.LARGE_CHECKPOINT
        return _mapped(path) if is_large else None

    def _load(self, name: str, onto_gpu: bool) -> Any:
        if name in self._own_placements:
            file = io.BytesIO(self._own_objects[name])
            return devices.load(file, self._own_placements[name] if onto_gpu else None)
        if name in self._own_objects:
            return self._own_objects[name]
        path = self._folder / self.objects[name]
        if path.suffix == ".pkl":
            return _unpickled(path)
        if path.suffix == ".safetensors":
            return importlib.import_module("safetensors.torch").load(path.read_bytes())
        placement = self._placements.get(name, {}) if onto_gpu else None
        if self._source and path.name in frozen_tensors.split_files(self._folder):
            with self._source.assembled(self._folder, path.name) as whole:
                return devices.load(whole, placement)
        return devices.load(path, placement)

    @property
    def files(self) -> StoredFiles | None:
        reserved = [MANIFEST, frozen_tensors.PARTS, SEGMENTS, *self.objects.values()]
        return StoredFiles(self._folder, reserved)

    def relocate(self, state: Any, folders: list[str]) -> Any:
        """Rewrite the paths in a state to these folders, if it was saved in others.

        That happens to a clone, and to a trial that has moved to a node with another TMPDIR.
        """
        moves = {old: new for old, new in zip(self._folders, folders, strict=False) if old != new}
        return _relocate(state, moves) if moves else state


def _mapped(path: Path) -> Any:
    from rungway.trainers.checkpoints import mapped  # It imports torch.

    return mapped.load(path)


def _unpickled(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)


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
