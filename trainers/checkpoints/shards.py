"""A state of which each rank holds a part, and tensors that are read a part at a time."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Box = tuple[slice, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class LazyTensor:
    """A tensor whose values are read or computed only when it is indexed by a box."""

    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[Box], Tensor]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __getitem__(self, box: Box) -> Tensor:
        return self.read(box)

    def new_zeros(self, shape: Sequence[int]) -> "LazyTensor":
        zeros = torch.zeros((), dtype=self.dtype).expand(tuple(shape))
        return LazyTensor(zeros.shape, self.dtype, lambda box: zeros[box].contiguous())


def whole(value: Any) -> Any:
    """Return the values of a lazy tensor, and anything else as it is."""
    return value[(slice(None),) * value.ndim] if isinstance(value, LazyTensor) else value


def _runs(indices: Iterable[int]) -> tuple[range, ...]:
    groups = itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0])
    runs = ([index for _, index in pairs] for _, pairs in groups)
    return tuple(range(run[0], run[-1] + 1) for run in runs)


@dataclasses.dataclass(frozen=True)
class Region:
    """The part of a tensor of `shape` that a rank holds: along each dimension, runs of indices."""

    shape: torch.Size
    runs: tuple[tuple[range, ...], ...]

    @classmethod
    def all_of(cls, shape: Sequence[int]) -> "Region":
        return cls(torch.Size(shape), tuple((range(size),) if size else () for size in shape))

    @property
    def local_shape(self) -> torch.Size:
        return torch.Size(sum(map(len, runs)) for runs in self.runs)

    def select(self, dim: int, positions: Iterable[int]) -> "Region":
        """Return the part that is at these positions of this one."""
        indices, runs = list(itertools.chain(*self.runs[dim])), list(self.runs)
        runs[dim] = _runs(indices[position] for position in positions)
        return Region(self.shape, tuple(runs))

    def boxes(self) -> Iterator[tuple[Box, Box]]:
        """Yield each box of the region, as it lies in the whole tensor and in the part."""
        dims = []
        for runs in self.runs:
            ends = zip(runs, itertools.accumulate(map(len, runs)), strict=True)
            dims.append([(slice(r.start, r.stop), slice(end - len(r), end)) for r, end in ends])
        for pairs in itertools.product(*dims):
            yield tuple(pair[0] for pair in pairs), tuple(pair[1] for pair in pairs)

    @torch.no_grad()
    def copy(self, source: Tensor | LazyTensor, part: Tensor) -> Tensor:
        """Copy this region of a whole tensor into `part`, and return that."""
        if all(self.runs):
            bounds = tuple(
                slice(min(r.start for r in runs), max(r.stop for r in runs)) for runs in self.runs
            )
            values = source[bounds]
            for outer, inner in self.boxes():
                pairs = zip(outer, bounds, strict=True)
                box = tuple(slice(cut.start - at.start, cut.stop - at.start) for cut, at in pairs)
                part[inner].copy_(values[box])
        return part

    def of(self, source: Tensor | LazyTensor, device: torch.device | None = None) -> Tensor:
        """Return a copy of this region of a whole tensor."""
        return self.copy(source, torch.empty(self.local_shape, dtype=source.dtype, device=device))


@dataclasses.dataclass(frozen=True, eq=False)
class Piece:
    """Stands in a state for a tensor, of which this rank offers the `values` in `region`."""

    region: Region
    values: Tensor | LazyTensor | None
    """None if only other ranks have the tensor."""


@dataclasses.dataclass(frozen=True)
class ShardedState:
    """One rank's part of a state. The dicts of all ranks together make the whole.

    Ranks that offer the same region of a tensor must have the same values there. Whatever is not
    a `Piece` is taken from the first rank that has it.
    """

    state: Mapping[str, Any]
    beside: Callable[[str], Mapping[str, str]] = lambda file: {}
    """Given the name of the state's file, returns the text files to download with it."""
    own: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)
    """The entries that differ between ranks, which this rank is to get back."""


def map_leaves(change: Callable[[Any], Any], state: Any) -> Any:
    """Return a copy of nested dicts, lists and tuples, with all else changed."""
    if isinstance(state, dict):
        changed = state.copy()
        changed.update({key: map_leaves(change, value) for key, value in state.items()})
        if hasattr(state, "_metadata"):  # the versions of a model's modules
            changed._metadata = state._metadata  # type: ignore[attr-defined]
        return changed
    if type(state) in (list, tuple):
        return type(state)(map_leaves(change, value) for value in state)
    return change(state)
