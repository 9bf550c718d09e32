"""Writing a sharded state as one safetensors file for each rank, and reading it back lazily."""

import collections
import dataclasses
import functools
import io
import json
import math
import pickle
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from rungway.common import sharded_tensors
from rungway.common.sharded_tensors import Chunk, RangeReader, TensorRecord
from rungway.trainers.checkpoints.shards import (
    Box,
    LazyTensor,
    Piece,
    Region,
    ShardedState,
    map_leaves,
    whole,
)
from rungway.trainers.checkpoints.store import WrittenByRanks

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "BOOL": torch.bool,
    "C64": torch.complex64,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


@dataclasses.dataclass(frozen=True, eq=False)
class _Offer:
    """A `Piece` without its values, which are number `number` of those that its rank offers."""

    region: Region
    dtype: torch.dtype | None
    number: int


class _Assigned(NamedTuple):
    """A box that a rank is to write, of the piece of that `number`."""

    number: int
    inner: Box
    name: str
    dtype: torch.dtype
    chunk: Chunk


class RankFile(NamedTuple):
    """What one rank is to write."""

    name: str
    header: bytes
    boxes: list[tuple[int, Box]]
    size: int


class RankShards:
    """One rank's side of saving a sharded state."""

    def __init__(self, state: ShardedState) -> None:
        self._values: list[Any] = []
        self.offers = map_leaves(functools.partial(self._offer, {}), state.state)
        """The state without its values, which is small enough to send to rank 0."""

    def _offer(self, known: dict[int, _Offer], leaf: Any) -> Any:
        if isinstance(leaf, Tensor | Piece) and id(leaf) not in known:
            piece = leaf if isinstance(leaf, Piece) else Piece(Region.all_of(leaf.shape), leaf)
            dtype = None if piece.values is None else piece.values.dtype
            known[id(leaf)] = _Offer(piece.region, dtype, len(self._values))
            self._values.append(piece.values)
        return known.get(id(leaf), leaf)

    def write(self, assigned: RankFile, file: IO[bytes]) -> None:
        """Write this rank's file. One box at a time is copied to the host."""
        file.write(assigned.header)
        for number, box in assigned.boxes:
            values = self._values[number][box].detach().cpu().resolve_conj().contiguous()
            file.write(values.as_strided([values.numel()], [1]).view(torch.uint8).numpy().data)


@dataclasses.dataclass(frozen=True, eq=False)
class _Stored:
    key: int
    shape: tuple[int, ...]
    dtype: torch.dtype


class _Storage(NamedTuple):
    key: int
    size: int


class _StructurePickler(pickle.Pickler):
    """Pickles as `torch.save` does, though the tensors are not there."""

    def persistent_id(self, thing: Any) -> Any:
        is_storage = isinstance(thing, _Storage)
        return (
            ("storage", torch.UntypedStorage, str(thing.key), "cpu", thing.size)
            if is_storage
            else None
        )

    def reducer_override(self, thing: Any) -> Any:
        if not isinstance(thing, _Stored):
            return NotImplemented
        like = torch.empty(thing.shape, dtype=thing.dtype, device="meta")
        layout: Any = (0, thing.shape, like.stride(), False, collections.OrderedDict(), thing.dtype)
        return torch._utils._rebuild_tensor_v3, (_Storage(thing.key, like.nbytes), *layout)


class ShardPlan(WrittenByRanks):
    """Rank 0's side: the whole state's structure, and which rank writes each box."""

    def __init__(self, file: str, offers: Sequence[Any], beside: Mapping[str, str]) -> None:
        """`offers` are those of every rank's `RankShards`, and `file` is the whole file's name."""
        self._beside = dict(beside)
        self._names = [f"{file}.rank{n}{sharded_tensors.SUFFIX}" for n in range(len(offers))]
        self._records: list[TensorRecord] = []
        self._assigned: list[list[_Assigned]] = [[] for _ in offers]
        self._loads = [0] * len(offers)
        self._tied: dict[_Offer, _Stored] = {}
        self._structure = self._merged(dict(enumerate(offers)), ())
        self.files = list(map(_lay_out, self._names, self._assigned))
        """What each rank is to write."""

    def _merged(self, by_rank: Mapping[int, Any], path: tuple[Any, ...]) -> Any:
        rank, first = next(iter(by_rank.items()))
        if isinstance(first, _Offer):
            if first not in self._tied:
                self._tied[first] = self._assign(by_rank, ".".join(map(str, path)))
            return self._tied[first]
        if type(first) in (list, tuple):
            return type(first)(self._merged({rank: v}, (*path, n)) for n, v in enumerate(first))
        if not isinstance(first, dict):
            return first
        keys = list(dict.fromkeys(key for each in by_rank.values() for key in each))
        merged = map_leaves(lambda leaf: leaf, first)
        merged.clear()
        for key in sorted(keys) if all(isinstance(key, int) for key in keys) else keys:
            values = {rank: each[key] for rank, each in by_rank.items() if key in each}
            merged[key] = self._merged(values, (*path, key))
        return merged

    def _assign(self, by_rank: Mapping[int, _Offer], name: str) -> _Stored:
        """Give each box of a tensor to the least busy of the ranks that have it."""
        offers = {rank: offer for rank, offer in by_rank.items() if offer.dtype is not None}
        kinds = {(offer.region.shape, offer.dtype) for offer in offers.values()}
        if len(kinds) != 1:
            raise ValueError(f"cannot save {name}: the ranks disagree on its shape or its type")
        ((shape, dtype),) = kinds
        if dtype not in _DTYPE_NAMES:
            raise TypeError(f"cannot save {name} in shards: safetensors has no {dtype}")
        holders: dict[tuple[tuple[int, ...], ...], dict[int, Box]] = collections.defaultdict(dict)
        for rank, offer in offers.items():
            for outer, inner in offer.region.boxes():
                sizes = tuple(cut.stop - cut.start for cut in outer)
                holders[tuple(cut.start for cut in outer), sizes][rank] = inner
        if sum(math.prod(sizes) for _, sizes in holders) < shape.numel():
            raise ValueError(f"cannot save {name}: no rank holds a part of it")
        chunks = []
        for (start, sizes), boxes in holders.items():
            rank = min(boxes, key=self._loads.__getitem__)
            self._loads[rank] += math.prod(sizes) * dtype.itemsize
            chunks.append(Chunk(file=self._names[rank], offset=0, start=start, shape=sizes))
            label = f"{name}@{','.join(map(str, start))}"
            assigned = _Assigned(offers[rank].number, boxes[rank], label, dtype, chunks[-1])
            self._assigned[rank].append(assigned)
        self._records.append(TensorRecord(shape=shape, item_size=dtype.itemsize, chunks=chunks))
        return _Stored(len(self._records) - 1, tuple(shape), dtype)

    def write(self, path: Path, checkpoint: str) -> sharded_tensors.Index:
        with path.open("wb") as file:
            _StructurePickler(file, torch.serialization.DEFAULT_PROTOCOL).dump(self._structure)
        return {"checkpoint": checkpoint, "tensors": self._records, "beside": self._beside}


def _lay_out(name: str, assigned: list[_Assigned]) -> RankFile:
    """Place a rank's boxes in its file, and note each one's offset in its chunk."""
    assigned = sorted(assigned, key=lambda each: -each.dtype.itemsize)  # This aligns them all.
    entries, end = {}, 0
    for each in assigned:
        start, end = end, end + math.prod(each.chunk["shape"]) * each.dtype.itemsize
        each.chunk["offset"] = start
        entries[each.name] = {
            "dtype": _DTYPE_NAMES[each.dtype],
            "shape": each.chunk["shape"],
            "data_offsets": [start, end],
        }
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    for each in assigned:
        each.chunk["offset"] += len(header)
    return RankFile(name, header, [(e.number, e.inner) for e in assigned], len(header) + end)


def _lazy(record: TensorRecord, dtype: torch.dtype, read: RangeReader) -> LazyTensor:
    def values(box: Box) -> Tensor:
        shape = [len(range(size)[cut]) for cut, size in zip(box, record["shape"], strict=True)]
        if not all(shape):
            return torch.empty(shape, dtype=dtype)
        content = sharded_tensors.read_box(record, box, read)
        return torch.from_numpy(content).view(dtype).view(shape)

    return LazyTensor(torch.Size(record["shape"]), dtype, values)


def load_lazily(index: sharded_tensors.Index, structure: bytes, read: RangeReader) -> Any:
    """Return a sharded state, in which all tensors but single numbers are lazy."""

    def rebuild(key: int, *layout: Any) -> Any:
        tensor = _lazy(index["tensors"][key], layout[-1], read)
        return tensor if tensor.ndim else whole(tensor)

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, record: Any) -> int:
            return int(record[2])

        def find_class(self, module: str, name: str) -> Any:
            return rebuild if name == "_rebuild_tensor_v3" else super().find_class(module, name)

    return Unpickler(io.BytesIO(structure)).load()


def _read_range(file: str, start: int, stop: int) -> bytes:
    with open(file, "rb") as opened:
        opened.seek(start)
        return opened.read(stop - start)


def open_safetensors(path: Path) -> dict[str, LazyTensor]:
    """Return the tensors of any safetensors file.

    The library would map the file, and every page that it touched would count as this rank's.
    """
    start = 8 + int.from_bytes(_read_range(str(path), 0, 8), "little")
    if start > path.stat().st_size:
        raise ValueError(f"{path} is not a safetensors file, or is cut short")
    tensors = {}
    for name, entry in json.loads(_read_range(str(path), 8, start)).items():
        if name == "__metadata__":
            continue
        if (dtype := _DTYPES.get(entry["dtype"])) is None:
            raise ValueError(f"{name} in {path} is of type {entry['dtype']}, which cannot be read")
        shape, offset = entry["shape"], start + entry["data_offsets"][0]
        chunk = Chunk(file=str(path), offset=offset, start=[0] * len(shape), shape=shape)
        record = TensorRecord(shape=shape, item_size=dtype.itemsize, chunks=[chunk])
        tensors[name] = _lazy(record, dtype, _read_range)
    return tensors
