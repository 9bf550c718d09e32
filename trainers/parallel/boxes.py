"""Boxes: rectangular parts of a tensor, given as a range along each dimension."""

import itertools
from collections.abc import Sequence
from types import EllipsisType

Box = tuple[range, ...]


def shares(count: int, parts: int) -> list[range]:
    """Split `range(count)` as `torch.tensor_split` does, with the longer shares first."""
    size, longer = divmod(count, parts)
    starts = [part * size + min(part, longer) for part in range(parts + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(starts)]


def whole(shape: Sequence[int]) -> Box:
    return tuple(map(range, shape))


def extent(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def overlap(one: Box, other: Box) -> Box:
    return tuple(
        range(start := max(a.start, b.start), max(start, min(a.stop, b.stop)))
        for a, b in zip(one, other, strict=True)
    )


def is_empty(box: Box) -> bool:
    return not all(box)


def covers(outer: Box, inner: Box) -> bool:
    return is_empty(inner) or overlap(outer, inner) == inner


def within(part: Box, held: Box) -> tuple[EllipsisType | slice, ...]:
    """Return the index of `part` in a tensor whose last dimensions hold `held`."""
    spans = zip(part, held, strict=True)
    return (..., *(slice(span.start - own.start, span.stop - own.start) for span, own in spans))
