"""Training on a table that is too large for the data cache, from a file on the node's disk.

The encoded rows are shuffled once as that file is written. An epoch then reads it in blocks, in an
order that follows from the trial's seed and the epoch alone. A sample's index is its position in
that order, so a rank's share of a batch is a run of rows that it can read by itself.
"""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rungway.common import size_limits
from rungway.common.processes import OWN_THREAD
from rungway.trainers.parallel.devices import Pair, read_ahead
from rungway.trainers.parallel.task import Epoch, Pairs
from rungway.trainers.recipes.supervised.batches import Batches, EpochOrder
from rungway.trainers.recipes.tables.encoding import Encoding

Rows = NDArray[np.float32]
"""Compact rows, each with its target last."""

_BUCKET_BYTES = 16 * size_limits.MIB
_BLOCK_BYTES, _FEWEST_BLOCKS = 256 * size_limits.KIB, 64
_READ_BYTES = 4 * size_limits.MIB


class RowFile:
    """`count` rows of `width` numbers, which begin at row `first` of a file."""

    def __init__(self, file: BinaryIO, width: int, first: int, count: int) -> None:
        self.count, self.width, self.row_bytes = count, width, 4 * width
        self._file, self._first = file, first

    def _offset(self, row: int) -> int:
        return (self._first + row) * self.row_bytes

    def write(self, row: int, rows: Rows) -> None:
        self._file.seek(self._offset(row))
        self._file.write(np.ascontiguousarray(rows).data)
        self._file.flush()

    def read(self, runs: Sequence[tuple[int, int]]) -> Rows:
        """Read runs of rows, each given as its first row and its length."""
        rows, done = np.empty((sum(length for _, length in runs), self.width), np.float32), 0
        for row, length in runs:
            into, done = rows[done : done + length], done + length
            if os.preadv(self._file.fileno(), [into.data], self._offset(row)) != into.nbytes:
                raise OSError("the table's file in the data cache was cut short")
        return rows


class ShufflingWriter:
    """Fills a `RowFile` in a random order, with one bucket's worth of memory.

    Rows are dealt to the buckets in rounds, each of which begins at a random bucket. `finish` then
    shuffles each bucket. The few rows of the last, incomplete round lie at the end.
    """

    def __init__(self, target: RowFile, seed: int) -> None:
        self._target, self._rng = target, np.random.default_rng(seed)
        self._buckets = min(-(-target.count * target.row_bytes // _BUCKET_BYTES), target.count)
        self._depth, self._rounds = target.count // self._buckets, 0
        self._waiting: list[Rows] = []

    def add(self, rows: Rows) -> None:
        self._waiting.append(rows)
        if sum(each.nbytes for each in self._waiting) >= _BUCKET_BYTES // 2:
            self._deal()

    def _deal(self) -> None:
        rows, buckets = np.concatenate(self._waiting), self._buckets
        rounds = len(rows) // buckets
        self._waiting = [rows[rounds * buckets :].copy()]
        firsts, starts = (
            np.arange(rounds) * buckets,
            (self._rng.random(rounds) * buckets).astype(int),
        )
        for bucket in range(buckets if rounds else 0):
            own = rows[firsts + (starts + bucket) % buckets]
            self._target.write(bucket * self._depth + self._rounds, own)
        self._rounds += rounds

    def finish(self) -> None:
        self._deal()
        if len(rest := self._waiting[0]):
            self._target.write(self._buckets * self._depth, rest)
        for first in range(0, self._buckets * self._depth, self._depth):
            rows = self._target.read([(first, self._depth)])
            self._target.write(first, self._rng.permutation(rows))


@functools.lru_cache(2)
def _block_order(seed: tuple[int, ...], blocks: int, rows: int) -> tuple[NDArray[np.int64], int]:
    """Return the blocks' order, and a shift that gives each epoch's batches other boundaries."""
    rng = np.random.default_rng(seed)
    return np.append(rng.permutation(blocks), blocks), int(rng.integers(rows))


class StreamSource:
    is_lasting = False
    device = torch.device("cpu")

    def __init__(self, rows: RowFile, encoding: Encoding) -> None:
        self._rows, self._encoding = rows, encoding
        self.class_count = encoding.output_size
        self._block = max(min(_BLOCK_BYTES // rows.row_bytes, rows.count // _FEWEST_BLOCKS), 1)

    def __len__(self) -> int:
        return self._rows.count

    def _runs(self, positions: Tensor, seed: tuple[int, ...]) -> list[tuple[int, int]]:
        rows = positions.numpy()
        if seed:
            order, shift = _block_order(seed, len(self) // self._block, len(self))
            blocks, within = np.divmod((rows + shift) % len(self), self._block)
            rows = order[blocks] * self._block + within
        starts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
        lengths = np.diff(starts, append=len(rows))
        return list(zip(rows[starts].tolist(), lengths.tolist(), strict=True))

    def take(self, indices: Tensor, seed: tuple[int, ...] = ()) -> Pair:
        rows, encoding = (
            torch.from_numpy(self._rows.read(self._runs(indices, seed))),
            self._encoding,
        )
        inputs, targets = encoding.expand(rows[:, :-1]), encoding.typed_targets(rows[:, -1])
        return inputs.contiguous(), targets.contiguous()

    def each(self, parts: Sequence[Tensor], seed: tuple[int, ...], device: torch.device) -> Pairs:
        with contextlib.closing(self._pairs(parts, seed)) as pairs:
            is_uploaded = device.type == "cuda"
            yield from read_ahead(lambda _: next(pairs), parts, device) if is_uploaded else pairs

    def _pairs(self, parts: Iterable[Tensor], seed: tuple[int, ...]) -> Pairs:
        """Yield the parts of one read, while a thread makes the next."""
        rest, rows = iter(parts), _READ_BYTES // (4 * self._encoding.input_size)

        def read() -> list[Pair]:
            if (first := next(rest, None)) is None:
                return []
            group = [first, *itertools.islice(rest, rows // max(len(first), 1))]
            sizes = [part.shape[0] for part in group]
            inputs, targets = (
                torch.split(each, sizes) for each in self.take(torch.cat(group), seed)
            )
            return list(zip(inputs, targets, strict=True))

        with ThreadPoolExecutor(1, OWN_THREAD) as reader:
            coming = reader.submit(read)
            while pairs := coming.result():
                coming = reader.submit(read)
                yield from pairs

    def on(self, device: torch.device) -> "StreamSource":
        return self

    def leave_device(self) -> None:
        """Do nothing, since it keeps no copy there."""

    def close(self) -> None:
        """Do nothing. The file stays open for the worker's next trial."""


class _Positions(Sequence[Tensor]):
    """The indices of each batch. They are made on demand, as all of them would fill the memory."""

    def __init__(self, starts: range, size: int, count: int) -> None:
        self._starts, self._size, self._count = starts, size, count

    def __len__(self) -> int:
        return len(self._starts)

    @overload
    def __getitem__(self, at: int) -> Tensor: ...
    @overload
    def __getitem__(self, at: slice) -> "_Positions": ...
    def __getitem__(self, at: int | slice) -> "Tensor | _Positions":
        if isinstance(start := self._starts[at], range):
            return _Positions(start, self._size, self._count)
        return torch.from_numpy(np.arange(start, min(start + self._size, self._count)))


class StreamedBatches(Batches):
    def in_order(self) -> Epoch:
        return self._streamed(())

    def shuffled(self, seed: int, epoch: int) -> Epoch:
        return self._streamed((seed, epoch))

    def _streamed(self, seed: tuple[int, ...]) -> Epoch:
        count, order = len(self.source), EpochOrder(torch.arange(0), None)
        return self._epoch(order, seed, _Positions(range(0, count, self.size), self.size, count))
