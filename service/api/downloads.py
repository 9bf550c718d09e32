"""Streams a checkpoint as a tar, and checks its files on the way."""

import contextlib
import itertools
import stat
import tarfile
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fastapi.responses import StreamingResponse

from rungway.common import checksums, frozen_tensors, size_limits
from rungway.common.checksums import CHECKSUMS, DamagedCheckpoint
from rungway.common.storage import SEGMENTS, Entry, Storage, chunks_of, entries_in
from rungway.service.api.streams import ClosingStream
from rungway.service.engine.checkpoint_collector import CheckpointCollector
from rungway.service.errors import Conflict, NotFound
from rungway.service.store.views import StoredCheckpoint, Views

TAR = "application/x-tar"
_READ_AHEAD = 16 * size_limits.MIB  # Damage within this much is refused before anything is sent.
_END = bytes(2 * tarfile.BLOCKSIZE)


class _Member(NamedTuple):
    entry: Entry
    content: Callable[[], Iterable[bytes]]

    @property
    def header(self) -> bytes:
        info = tarfile.TarInfo(self.entry.name)
        info.mode, info.mtime = stat.S_IMODE(self.entry.mode), int(self.entry.modified)
        if stat.S_ISDIR(self.entry.mode):
            info.type = tarfile.DIRTYPE
        else:
            info.size = self.entry.size
        return info.tobuf()

    @property
    def size(self) -> int:
        return 0 if stat.S_ISDIR(self.entry.mode) else self.entry.size

    @property
    def padding(self) -> bytes:
        return bytes(-self.size % tarfile.BLOCKSIZE)


class Downloads:
    def __init__(self, views: Views, storage: Storage, collector: CheckpointCollector) -> None:
        self._views, self._storage, self._collector = views, storage, collector
        # A stream can only be cut, so the cause is kept for the client's next try.
        self._damage: dict[str, DamagedCheckpoint] = {}

    def respond(self, id: str, best: bool, step: int | None) -> StreamingResponse:
        with contextlib.ExitStack() as cleanup:
            stored = self._pin(partial(self._views.checkpoint, id, best, step), cleanup)
            try:
                if stored.key in self._damage:
                    raise self._damage.pop(stored.key)
                length, chunks = cleanup.enter_context(tar_of(self._storage, stored))
                start = bytearray()
                while len(start) < _READ_AHEAD and (chunk := next(chunks, None)) is not None:
                    start += chunk
            except DamagedCheckpoint as damage:
                raise Conflict(checksums.explain(id, damage)) from None
            return ClosingStream(
                itertools.chain([bytes(start)], self._noting_damage(stored.key, chunks)),
                cleanup.pop_all(),
                headers={
                    "Content-Length": str(length),
                    "Content-Disposition": f'attachment; filename="{id}{"-best" * best}.tar"',
                },
                media_type=TAR,
            )

    def _pin(
        self, find: Callable[[], StoredCheckpoint], cleanup: contextlib.ExitStack
    ) -> StoredCheckpoint:
        """Keep the checkpoint from being deleted, though its trial saves again meanwhile."""
        while True:
            with contextlib.ExitStack() as pinning:
                pinning.enter_context(self._collector.pinned((stored := find()).key))
                if find() == stored:
                    cleanup.enter_context(pinning.pop_all())
                    return stored

    def _noting_damage(self, key: str, chunks: Iterator[bytes]) -> Iterator[bytes]:
        try:
            yield from chunks
        except DamagedCheckpoint as damage:
            self._damage[key] = DamagedCheckpoint(str(damage))
            raise


@contextlib.contextmanager
def tar_of(storage: Storage, stored: StoredCheckpoint) -> Iterator[tuple[int, Iterator[bytes]]]:
    """Yield the length of a checkpoint's tar, and its content."""
    with contextlib.ExitStack() as cleanup:
        members = _members(storage, stored, cleanup)
        length = sum(len(each.header) + each.size + len(each.padding) for each in members)
        yield length + len(_END), cleanup.enter_context(contextlib.closing(_tar(members)))


def _members(
    storage: Storage, stored: StoredCheckpoint, cleanup: contextlib.ExitStack
) -> list[_Member]:
    key = stored.key
    if not (entries := storage.entries(key)):
        raise NotFound(f"the checkpoint is missing from {storage.locate(key)}")
    expected = checksums.read(storage, key)
    checksums.check_sizes(checksums.sizes_of(entries), expected, stored.size)

    def content(name: str) -> Iterator[bytes]:
        return checksums.checked(name, storage.chunks(f"{key}/{name}"), expected.get(name))

    members = {
        each.name: _Member(each, tuple if stat.S_ISDIR(each.mode) else partial(content, name))
        for each in entries
        if (name := each.name).partition("/")[0] not in (frozen_tensors.PARTS, SEGMENTS, CHECKSUMS)
    }
    if any(each.name.startswith(frozen_tensors.PARTS) for each in entries):
        members |= {each.entry.name: each for each in _assembled(storage, stored, cleanup)}
    return list(members.values())


def _assembled(
    storage: Storage, stored: StoredCheckpoint, cleanup: contextlib.ExitStack
) -> Iterator[_Member]:
    """Put together the files that lack their frozen weights or their shards."""
    scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
    with storage.reading(stored.key, frozen_tensors.SHARDS) as folder:
        checksums.verify(storage, stored.key, copy=folder)
        for name in frozen_tensors.split_files(folder):
            with (scratch / name).open("wb") as whole:
                frozen_tensors.assemble(storage, stored.experiment, folder, name, whole)
        for name, text in frozen_tensors.files_beside(folder).items():
            (scratch / name).write_text(text)
    for entry in entries_in(scratch):
        yield _Member(entry, partial(chunks_of, scratch / entry.name))


def _tar(members: Iterable[_Member]) -> Generator[bytes, None, None]:
    for member in members:
        yield member.header
        yield from member.content()
        yield member.padding
    yield _END
