"""Checkpoint files whose frozen weights are stored once for the whole experiment.

Such a file is cut into the bytes of its frozen tensors, which are stored under their digests, and
the rest. Putting it together needs no torch, so the service can do it. A file that the ranks wrote
in shards is put together through the same calls.
docs/reference/checkpoints.md has the format.
"""

import contextlib
import hashlib
import json
import os
import shutil
import sys
import tempfile
import threading
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from rungway.common import checksums, sharded_tensors
from rungway.common.storage import Storage, checkpoint_key, open_storage

FROZEN = "frozen"
"""The folder of an experiment's frozen tensors, beside its checkpoints."""
PARTS = ".rungway-parts"
"""A checkpoint's folder with a split file's other bytes as NAME, and its gaps as NAME.json."""
SHARDS = f"{PARTS}/*{sharded_tensors.SUFFIX}"
"""The pattern of the files that ranks wrote. For those, NAME.json is an index of the shards."""

_completing = threading.Lock()


class Gap(NamedTuple):
    """A place where a frozen tensor was cut out. `offset` counts the bytes that remain."""

    offset: int
    digest: str


class DamagedTensor(checksums.DamagedCheckpoint):
    def __init__(self, digest: str) -> None:
        super().__init__(f"its frozen weights in {FROZEN}/{digest} are missing or have changed")
        self.digest = digest


def tensor_key(experiment: str, digest: str) -> str:
    return checkpoint_key(experiment, f"{FROZEN}/{digest}")


def split_files(folder: Path) -> list[str]:
    """Return the names of a checkpoint's files that lack their frozen weights or their shards."""
    return sorted(index.stem for index in (folder / PARTS).glob("*.json"))


def shard_index(folder: Path, name: str) -> sharded_tensors.Index | None:
    """Return the index of a checkpoint's file, if that was written in shards."""
    path = folder / PARTS / f"{name}.json"
    index: Any = json.loads(path.read_bytes()) if path.exists() else None
    return cast(sharded_tensors.Index, index) if isinstance(index, dict) else None


def shard_reader(
    storage: Storage, experiment: str, folder: Path, index: sharded_tensors.Index
) -> sharded_tensors.RangeReader:
    """Return what reads the ranks' files: in the open checkpoint, or else in the storage."""
    copy = open_storage(str(folder))
    key = checkpoint_key(experiment, _plain_name(index["checkpoint"]))

    def read(file: str, start: int, stop: int) -> bytes:
        if copy.exists(path := f"{PARTS}/{_plain_name(file)}"):
            return copy.read_range(path, start, stop)
        return storage.read_range(f"{key}/{path}", start, stop)

    return read


def files_beside(folder: Path) -> dict[str, str]:
    """Return the text files that a whole copy of a checkpoint adds, unless it has such files."""
    indexes = filter(None, (shard_index(folder, name) for name in split_files(folder)))
    # Of several models, the one that is tracked as `model` counts.
    chosen = shard_index(folder, "model.pt") or next((i for i in indexes if i["beside"]), None)
    files = chosen["beside"] if chosen else {}
    return {name: text for name, text in files.items() if not (folder / _plain_name(name)).exists()}


def _plain_name(name: str) -> str:
    """Refuse a path in an index, which a trial wrote and the service follows."""
    if "/" in name or name.startswith("."):
        raise ValueError(f"a checkpoint's index may name no path, but has {name!r}")
    return name


def assemble(storage: Storage, experiment: str, folder: Path, name: str, into: IO[bytes]) -> None:
    """Write one of the `split_files` whole, with its frozen tensors put back."""
    if index := shard_index(folder, name):
        read = shard_reader(storage, experiment, folder, index)
        sharded_tensors.assemble(index, (folder / PARTS / name).read_bytes(), read, into)
        return
    gaps = [Gap(*gap) for gap in json.loads((folder / PARTS / f"{name}.json").read_bytes())]
    with (folder / PARTS / name).open("rb") as rest:
        for gap in gaps:
            into.write(rest.read(gap.offset - rest.tell()))
            into.write(_read_tensor(storage, experiment, gap.digest))
        shutil.copyfileobj(rest, into)


def _read_tensor(storage: Storage, experiment: str, digest: str) -> bytes:
    with contextlib.suppress(FileNotFoundError):
        content = storage.read(tensor_key(experiment, digest))
        if hashlib.sha256(content).hexdigest() == digest:
            return content
    raise DamagedTensor(digest)


def complete_in_place(storage: Storage, experiment: str, checkpoint: str) -> None:
    """Replace each stub in a stored checkpoint by the whole file, unless that was done before."""
    key = checkpoint_key(experiment, checkpoint)
    marker = f"{key}/{PARTS}/completed"
    with _completing:
        if storage.exists(marker) or not storage.exists(f"{key}/{PARTS}"):
            return
        # A model that was saved in shards is too large to store twice.
        if any(name.endswith(sharded_tensors.SUFFIX) for name in storage.names(f"{key}/{PARTS}")):
            return
        with storage.reading(key) as folder:
            checksums.verify(storage, key, copy=folder)
            for name in split_files(folder):
                with storage.replacing(path := f"{key}/{name}") as file:
                    assemble(storage, experiment, folder, name, file)
                checksums.add(storage, key, {name: checksums.checksum_of(storage.chunks(path))})
        storage.write(marker, b"yes")


def is_whole(folder: Path) -> bool:
    """Return whether a stored checkpoint can be used without Rungway."""
    return not (folder / PARTS).exists() or (folder / PARTS / "completed").exists()


def load_whole(storage_url: str, experiment: str, checkpoint: str, name: str) -> Any:
    """Load the whole file that a stub stands for.

    `torch.load` calls this when it reads a stub, so stored files depend on its name and its
    arguments.
    """
    storage = open_storage(storage_url)
    # torch now trusts this function, so an untrusted file must not use it to read elsewhere.
    if _allowed and (storage.url, experiment) not in _allowed:
        raise PermissionError(
            f"{name} lacks some of its weights; `rungway checkpoint` makes a whole copy"
        )
    key = checkpoint_key(experiment, os.path.basename(checkpoint))
    with storage.reading(key) as folder, tempfile.TemporaryFile() as file:
        checksums.verify(storage, key, copy=folder)
        assemble(storage, experiment, folder, os.path.basename(name), file)
        file.seek(0)
        return sys.modules["torch"].load(file, map_location="cpu", weights_only=True)


_allowed: set[tuple[str, str]] = set()


def allow_loading(checkpoint_url: str) -> None:
    """Let `torch.load` read the stubs of an experiment whose URL the service has just given."""
    storage_url, _, rest = checkpoint_url.rpartition("/checkpoints/")
    _allowed.add((storage_url, rest.partition("/")[0]))
    if serialization := sys.modules.get("torch.serialization"):
        serialization.add_safe_globals([load_whole])
