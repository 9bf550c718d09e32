"""The sizes and checksums of a checkpoint's files, by which a damaged one is recognised.

docs/reference/checkpoints.md has the format.
"""

import json
import stat
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from rungway.common.storage import Entry, Storage, chunks_of, entries_in, open_storage

CHECKSUMS = ".rungway-checksums.json"


class DamagedCheckpoint(Exception):
    """A checkpoint is not as it was written. The message says how."""


class Checksum(NamedTuple):
    size: int = 0
    crc32: int = 0

    def plus(self, chunk: bytes | memoryview) -> "Checksum":
        return Checksum(self.size + memoryview(chunk).nbytes, zlib.crc32(chunk, self.crc32))


def checksum_of(chunks: Iterable[bytes]) -> Checksum:
    total = Checksum()
    for chunk in chunks:
        total = total.plus(chunk)
    return total


def write(
    folder: Path, left_out: Collection[str] = (), known: Mapping[str, Checksum] | None = None
) -> int:
    """Record the checksums of a new checkpoint's files, and return the size of them all.

    The `known` files are not read, and need not be in the folder.
    """
    files = [e for e in entries_in(folder) if not stat.S_ISDIR(e.mode) and e.name != CHECKSUMS]
    found = dict(known or {})
    sizes = {name: each.size for name, each in found.items()} | sizes_of(files)
    names = [name for name in sizes if name not in left_out and name not in found]
    found |= {name: checksum_of(chunks_of(folder / name)) for name in names}
    (folder / CHECKSUMS).write_text(json.dumps(found))
    return sum(sizes.values())


def add(storage: Storage, key: str, more: Mapping[str, Checksum]) -> None:
    """Record the checksums of files that were added to a stored checkpoint."""
    if known := read(storage, key):
        storage.write(f"{key}/{CHECKSUMS}", json.dumps(known | dict(more)).encode())


def read(storage: Storage, key: str) -> dict[str, Checksum]:
    """Return a checkpoint's checksums by file. One from an earlier release has none."""
    try:
        content = json.loads(storage.read(f"{key}/{CHECKSUMS}"))
        return {name: Checksum(*values) for name, values in content.items()}
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError, AttributeError):
        raise DamagedCheckpoint(f"{CHECKSUMS} cannot be read") from None


def check_sizes(
    sizes: Mapping[str, int], expected: Mapping[str, Checksum], least_total: int = 0
) -> None:
    """Raise `DamagedCheckpoint` if a file is missing or has another size.

    `least_total` is the size that the database has, which is all that is known of a checkpoint
    without checksums.
    """
    if not sizes:
        raise DamagedCheckpoint("its folder is missing or empty")
    for name, checksum in expected.items():
        if name not in sizes:
            raise DamagedCheckpoint(f"{name} is missing")
        if sizes[name] != checksum.size:
            raise DamagedCheckpoint(f"{name} has {sizes[name]:,} bytes, and had {checksum.size:,}")
    if not expected and (total := sum(sizes.values())) < least_total:
        raise DamagedCheckpoint(f"it has {total:,} bytes, and had {least_total:,}")


def sizes_of(entries: Iterable[Entry]) -> dict[str, int]:
    return {each.name: 0 if stat.S_ISDIR(each.mode) else each.size for each in entries}


def explain(trial: str, damage: DamagedCheckpoint) -> str:
    """Say why a trial's checkpoint is not handed out, and what to do."""
    fix = "Restore it from a backup, or run its parameters again as a new search"
    return f"the checkpoint of trial {trial} is damaged: {damage}. {fix}"


def checked(name: str, chunks: Iterable[bytes], expected: Checksum | None) -> Iterator[bytes]:
    """Pass a file's content on, and raise `DamagedCheckpoint` at its end if that has changed."""
    total = Checksum()
    try:
        for chunk in chunks:
            total = total.plus(chunk)
            yield chunk
    except FileNotFoundError:
        raise DamagedCheckpoint(f"{name} is missing") from None
    if expected and total != expected:
        raise DamagedCheckpoint(f"the content of {name} has changed")


def verify(
    storage: Storage,
    key: str,
    least_total: int = 0,
    copy: Path | None = None,
    share: slice = slice(None),
) -> None:
    """Raise `DamagedCheckpoint` unless a stored checkpoint is as it was written.

    The files that a local `copy` has are read there. `share` picks those whose content is read.
    """
    expected = read(open_storage(str(copy)), ".") if copy else read(storage, key)
    check_sizes(sizes_of(storage.entries(key)), expected, least_total)
    for name in list(expected)[share]:
        is_local = copy and (copy / name).exists()
        chunks = chunks_of(copy / name) if copy and is_local else storage.chunks(f"{key}/{name}")
        for _ in checked(name, chunks, expected[name]):
            pass
