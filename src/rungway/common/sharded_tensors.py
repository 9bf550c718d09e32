"""Checkpoint files whose tensors were written in shards, each by the rank that held it.

An index says where the chunks of each tensor lie in the ranks' safetensors files. Putting them
together only copies bytes, so the service can do it without torch, and without unpickling.
docs/reference/checkpoints.md has the format.
"""

import math
import struct
import sys
import zipfile
from collections.abc import Callable, Sequence
from typing import IO, Any, TypedDict

SUFFIX = ".safetensors"
_ALIGNMENT = 64
_ZIP_HEADER = 30 + 20  # with the sizes of zip64

RangeReader = Callable[[str, int, int], bytes]
"""Reads a file from one offset up to another."""


class Chunk(TypedDict):
    """A box of a tensor, whose values lie in row-major order at `offset` in `file`."""

    file: str
    offset: int
    start: Sequence[int]
    shape: Sequence[int]


class TensorRecord(TypedDict):
    shape: Sequence[int]
    item_size: int
    chunks: list[Chunk]


class Index(TypedDict):
    checkpoint: str
    tensors: list[TensorRecord]
    beside: dict[str, str]
    """The text files that a whole copy has next to this file."""


def read_box(record: TensorRecord, box: Sequence[slice], read: RangeReader) -> Any:
    """Return a box of a tensor as an array of bytes. Only the rows that cross it are read."""
    import numpy  # Slow to import, and most commands never come here.

    wanted = [range(size)[cut] for cut, size in zip(box, record["shape"], strict=True)] or [
        range(1)
    ]
    values = numpy.empty((*map(len, wanted), record["item_size"]), numpy.uint8)
    for chunk in record["chunks"]:
        starts, shape = chunk["start"] or [0], chunk["shape"] or [1]
        common = [
            range(max(each.start, start), min(each.stop, start + size))
            for each, start, size in zip(wanted, starts, shape, strict=True)
        ]
        if not all(common):
            continue
        row = math.prod(shape[1:]) * record["item_size"]
        first = chunk["offset"] + (common[0].start - starts[0]) * row
        content = read(chunk["file"], first, first + len(common[0]) * row)
        if len(content) != len(common[0]) * row:
            raise ValueError(f"{chunk['file']} is cut short")
        rows = numpy.frombuffer(content, numpy.uint8).reshape(len(common[0]), *shape[1:], -1)
        source = _within(common, [common[0].start, *starts[1:]])
        values[_within(common, [each.start for each in wanted])] = rows[source]
    return values.reshape(-1)


def _within(box: Sequence[range], corner: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(r.start - at, r.stop - at) for r, at in zip(box, corner, strict=True))


def assemble(index: Index, structure: bytes, read: RangeReader, into: IO[bytes]) -> None:
    """Write the archive that `torch.save` would, a tensor at a time. `structure` is its pickle."""
    with zipfile.ZipFile(into, "w") as archive:

        def add(name: str, content: Any) -> None:
            # A reader that maps the file needs aligned values. torch pads in the same way.
            entry = zipfile.ZipInfo(f"archive/{name}")
            padding = -(into.tell() + _ZIP_HEADER + len(entry.filename) + 4) % _ALIGNMENT
            entry.extra = struct.pack(f"<2sH{padding}x", b"FB", padding)
            with archive.open(entry, "w", force_zip64=True) as file:
                file.write(content)

        add("data.pkl", structure)
        add("byteorder", sys.byteorder.encode())
        for key, record in enumerate(index["tensors"]):
            add(f"data/{key}", read_box(record, [slice(None)] * len(record["shape"]), read).data)
        add("version", b"3\n")
