"""Writes and opens checkpoints: folders with the trial's files and a file per tracked object.

They are a stored format, which docs/reference/checkpoints.md describes.
"""

import contextlib
import functools
import io
import operator
import os
import pickle
import shutil
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, cast

from rungway.common import checksums, frozen_tensors, sharded_tensors, size_limits
from rungway.common.checksums import CHECKSUMS, Checksum, DamagedCheckpoint
from rungway.common.protocol import Checkpoint, Job
from rungway.common.storage import FILE_INDEX, SEGMENTS, Storage, checkpoint_key, checkpoint_prefix
from rungway.trainers.checkpoints import devices
from rungway.trainers.checkpoints.background import BackgroundWriter
from rungway.trainers.checkpoints.files import TrialFiles
from rungway.trainers.checkpoints.frozen_weights import (
    FrozenWeights,
    SplittingWriter,
    move_to_parts,
)
from rungway.trainers.checkpoints.segments import Segments
from rungway.trainers.common import randomness
from rungway.trainers.common.host_memory import available_memory

MANIFEST = ".rungway.pkl"
FORMAT = 3
_MEMORY_SHARE = 0.4  # of what is free, as the node's other workers may be saving too


_Serializer = Callable[[Any], devices.Placement | None]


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
        writer: BackgroundWriter | None = None,
    ) -> None:
        """`retry` runs each read and write. On a worker it waits out a full disk or an outage.

        With a `writer`, large checkpoints are finished in the background.
        """
        self._writer = writer
        self._storage = storage
        self.experiment = experiment
        self._retry = retry
        self._shared: set[str] = set()  # the frozen tensors that are known to be stored

    @property
    def is_remote(self) -> bool:
        return self._storage.is_remote

    @property
    def is_writing(self) -> bool:
        return self._writer is not None and not self._writer.wait(0)

    def in_foreground(self) -> "Checkpoints":
        """Return the same checkpoints, for a caller that has a writing thread of its own."""
        return Checkpoints(self._storage, self.experiment, self._retry)

    def save_state(
        self,
        job: Job,
        step: int,
        states: Mapping[str, Any],
        extras: Mapping[str, Any],
        files: TrialFiles | None = None,
        weights: FrozenWeights | None = None,
        adds_frozen: bool = True,
        segments: Segments | None = None,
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
        sharded = {n: state for n, state in states.items() if isinstance(state, WrittenByRanks)}
        extras = {key: value for key, value in extras.items() if value}
        extras["random"] = extras.get("random") or randomness.capture()
        plain = {name: state for name, state in states.items() if name not in {*foreign, *sharded}}
        size, is_later = _bytes_of(plain), False
        if self._writer and not (foreign or sharded):
            self._writer.wait()  # Only one copy is in memory at a time.
            is_large = size + (files.size if files else 0) >= size_limits.LARGE_CHECKPOINT
            is_later = is_large and size < _MEMORY_SHARE * available_memory()
        serializers = {name: _serializer(state, is_later) for name, state in plain.items()}
        if is_later:  # Training goes on, and may change what these refer to.
            extras = devices.loads(devices.dumps(extras))

        def store_files(folder: Path) -> None:
            if files:
                reserved = [MANIFEST, frozen_tensors.PARTS, *names.values()]
                files.store(folder, reserved, self.is_remote)

        def write_states(folder: Path) -> None:
            placements = {}
            where = self._storage.url, self.experiment, checkpoint_name(job, step)
            for state in foreign.values():
                state.write(folder)
            for name, plan in sharded.items():
                index = plan.write(folder / names[name], checkpoint_name(job, step))
                move_to_parts(folder / names[name], index, *where)
            for name, serialize in serializers.items():
                with _EagerFile(io.FileIO(path := folder / names[name], "w")) as file:
                    splitter = (
                        SplittingWriter(file, weights, share) if weights and weights.sizes else None
                    )
                    if placement := serialize((torch and splitter) or file):
                        placements[name] = placement
                if splitter and splitter.gaps:
                    move_to_parts(path, splitter.gaps, *where)
            # One that holds nothing of a later format stays readable by older workers and programs.
            is_new = not {FILE_INDEX, frozen_tensors.PARTS}.isdisjoint(os.listdir(folder))
            version = FORMAT if sharded or foreign else 2 if is_new else 1
            manifest: dict[str, Any] = {"format": version, "objects": names, **extras}
            if placements:
                manifest["devices"] = placements
            (folder / MANIFEST).write_bytes(devices.dumps(manifest))

        return self._save(job, step, store_files, write_states, names.values(), is_later, segments)

    def save_files(self, job: Job, step: int, files: TrialFiles) -> Checkpoint:
        """Save the files of a command."""
        if self._writer:
            self._writer.wait()
        store = functools.partial(files.store, reserved=(), is_remote=self.is_remote)
        is_later = bool(self._writer) and files.size >= size_limits.LARGE_CHECKPOINT
        return self._save(job, step, store, lambda folder: None, (), is_later)

    def _save(
        self,
        job: Job,
        step: int,
        store_files: Callable[[Path], None],
        write_states: Callable[[Path], None],
        state_files: Iterable[str],
        is_later: bool,
        segments: Segments | None = None,
    ) -> Checkpoint:
        """Copy the trial's files now, and do the rest in the background if it `is_later`."""
        saved, storage = Checkpoint(name=checkpoint_name(job, step), size=0), self._storage
        key = checkpoint_key(self.experiment, saved["name"])
        known: dict[str, Checksum] = {}

        def begin() -> Path:
            with contextlib.ExitStack() as on_error:
                on_error.callback(storage.discard, draft := storage.draft(key))
                store_files(draft)
                known.update(segments.store(storage, key, draft) if segments else {})
                on_error.pop_all()
            return draft

        def write() -> int:
            with contextlib.ExitStack() as on_error:
                for name in state_files:  # A half-written file would keep a full disk full.
                    on_error.callback((draft / name).unlink, missing_ok=True)
                write_states(draft)
                size = checksums.write(draft, frozen_tensors.split_files(draft), known)
                on_error.pop_all()
            return size

        def finish() -> None:
            with contextlib.ExitStack() as on_error:
                on_error.callback(storage.discard, draft)
                saved["size"] = self._retry(write)
                self._retry(lambda: storage.commit(key, draft))
                on_error.pop_all()
            if saved["size"] >= size_limits.MIB and (free := storage.free_bytes()) is not None:
                saved["free_bytes"] = free
            if is_later:
                storage.sync()

        draft: Path = self._retry(begin)
        if self._writer and is_later:
            self._writer.start(saved, finish)
        else:
            finish()
        return saved

    def add_shards(
        self, checkpoint: str, name: str, write: Callable[[IO[bytes]], None]
    ) -> dict[str, Checksum]:
        """Add a rank's file to a checkpoint that rank 0 has saved. It is durable on return."""
        path = f"{frozen_tensors.PARTS}/{name}"
        key = f"{checkpoint_key(self.experiment, checkpoint)}/{path}"

        def add() -> Checksum:
            with self._storage.replacing(key) as file:
                write(cast(IO[bytes], summing := _SummingWriter(file)))
            return summing.checksum

        return {path: self._retry(add)}

    def add_checksums(self, checkpoint: str, more: Mapping[str, Checksum]) -> None:
        key = checkpoint_key(self.experiment, checkpoint)
        self._retry(lambda: checksums.add(self._storage, key, more))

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
            folder,
            target,
            ignore=lambda *_: [frozen_tensors.PARTS, SEGMENTS, CHECKSUMS],
            dirs_exist_ok=True,
        )
        for name in frozen_tensors.split_files(folder):
            with (target / name).open("wb") as file:
                frozen_tensors.assemble(self._storage, self.experiment, folder, name, file)
        for name, text in frozen_tensors.files_beside(folder).items():
            (target / name).write_text(text)

    @contextlib.contextmanager
    def assembled(self, folder: Path, name: str) -> Iterator[Path]:
        """Yield a copy of an open checkpoint's file, with the frozen weights that it left out."""
        with tempfile.NamedTemporaryFile() as file:

            def assemble() -> None:
                file.truncate(file.seek(0))
                frozen_tensors.assemble(self._storage, self.experiment, folder, name, file)
                file.flush()

            try:
                self._retry(assemble)
            except frozen_tensors.DamagedTensor as damaged:  # The next save stores it anew.
                self._shared.discard(damaged.digest)
                self._storage.delete(frozen_tensors.tensor_key(self.experiment, damaged.digest))
                raise
            yield Path(file.name)

    @contextlib.contextmanager
    def open(self, name: str, size: int = 0, share: slice = slice(None)) -> Iterator[Path]:
        """Yield a checkpoint's folder, or raise `DamagedCheckpoint`.

        `size` is what the database has for it. Ranks divide the reading by each taking a `share`.
        """
        key = checkpoint_key(self.experiment, name)
        with contextlib.ExitStack() as cleanup:
            # Each rank reads only its own part of the shards.
            reading = functools.partial(self._storage.reading, key, frozen_tensors.SHARDS)
            try:
                folder = self._retry(lambda: cleanup.enter_context(reading()))
            except FileNotFoundError:
                raise DamagedCheckpoint("its folder is missing") from None
            self._retry(lambda: checksums.verify(self._storage, key, size, folder, share))
            yield folder


def _bytes_of(state: Any) -> int:
    """Add up the tensors and arrays in a state's dicts and lists."""
    if isinstance(state, dict | list | tuple):
        parts = state.values() if isinstance(state, dict) else state
        return sum(_bytes_of(part) for part in parts if not isinstance(part, int | float | str))
    with contextlib.suppress(Exception):  # A sparse tensor has no such number.
        return int(state.nbytes)
    return 0


def _serializer(state: Any, copies: bool) -> _Serializer:
    """Return what writes a state to a file. With `copies`, the state may change before that."""
    if "torch" in sys.modules:
        return devices.StateCopy(state).save if copies else functools.partial(devices.save, state)
    if not copies:
        return functools.partial(pickle.dump, state)
    # From protocol 5 on, an array is copied only once.
    pickle.dump(state, content := io.BytesIO(), protocol=5)
    return lambda file: shutil.copyfileobj(io.BytesIO(content.getvalue()), file)


class _SummingWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self.checksum, self._file = Checksum(), file

    def write(self, data: Any) -> int:
        self.checksum = self.checksum.plus(data)
        return self._file.write(data)


class _EagerFile(io.BufferedWriter):
    """Sends each large tensor on to the disk while the next one is being copied."""

    def write(self, data: Any) -> int:
        count = super().write(data)
        if count >= 256 * size_limits.KIB and sys.platform == "linux":
            # On pages that are not yet written, this advice starts the write.
            os.posix_fadvise(self.fileno(), self.tell() - count, 0, os.POSIX_FADV_DONTNEED)
        return count
