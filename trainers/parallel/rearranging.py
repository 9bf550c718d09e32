"""Views, slices and padding of tiles. A shape that merges or divides rows or columns gathers."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from rungway.trainers.parallel import resampling, windows
from rungway.trainers.parallel.halos import Patch, gather, refusal
from rungway.trainers.parallel.pixelwise import Function, broadcasting, map_patches


def _outline(patch: Patch) -> Tensor:
    return torch.empty(patch.shape, dtype=patch.local.dtype, device="meta")


def reshape(function: Function, input: Patch | Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """Call a function that keeps the order of the elements, such as `view` or `squeeze`."""
    args, kwargs = map_patches(_outline, (args, kwargs))
    if not isinstance(input, Patch):
        return function(input, *args, **kwargs)
    target = function(_outline(input), *args, **kwargs)
    if target.dtype != input.local.dtype:
        raise refusal("a view as another type")
    shape, old, axes = list(target.shape), input.shape, list[int]()
    for axis, span in zip(input.axes, input.regions[input.grid.index], strict=True):
        for dim, length in enumerate(target.shape):
            is_in_place = math.prod(target.shape[:dim]) == math.prod(old[:axis])
            if is_in_place and length == old[axis] and dim not in axes:
                axes.append(dim)
                shape[dim] = len(span)
                break
    if len(axes) < 2:
        return gather(input).reshape(target.shape)
    return input.showing(input.shown.reshape(shape), axes)


def permute(function: Function, input: Patch, /, *args: Any, **kwargs: Any) -> Patch:
    """Call a function that reorders the dimensions, such as `transpose`."""
    ndim = input.local.ndim
    order = function(torch.empty(tuple(range(ndim)), device="meta"), *args, **kwargs).shape
    axes = [order.index(axis + ndim) for axis in input.axes]
    return input.showing(input.shown.permute(*order), axes)


def index(input: Patch, key: Any) -> Patch | Tensor:
    """Index by slices, integers and None. Taking a single row or column gathers it."""
    parts = list(key) if isinstance(key, tuple) else [key]
    if not all(part is None or part is ... or type(part) in (slice, int) for part in parts):
        raise refusal("`indexing` by a tensor or a list")
    ndim = input.local.ndim
    at = next((n for n, part in enumerate(parts) if part is ...), len(parts))
    given = sum(part is not None and part is not ... for part in parts)
    parts[at : at + 1] = [slice(None)] * (ndim - given)
    places = [n for n, part in enumerate(parts) if part is not None]
    places = [places[axis] for axis in input.axes]
    kept = [range(length)[parts[n]] for length, n in zip(input.size, places, strict=True)]
    if any(isinstance(k, int) or len(k) < n for k, n in zip(kept, input.grid.shape, strict=True)):
        return gather(input)[key]
    for n in places:
        parts[n] = slice(None)
    axes = [sum(not isinstance(part, int) for part in parts[:n]) for n in places]
    return windows.crop(input.showing(input.shown[tuple(parts)], axes), *kept)


def narrow(input: Patch, dim: int, start: int, length: int) -> Patch | Tensor:
    first = start % input.shape[dim]
    return index(input, (*[slice(None)] * (dim % input.local.ndim), slice(first, first + length)))


def expand(input: Patch, *sizes: Any, size: Sequence[int] | None = None) -> Any:
    shape = _outline(input).expand(size or (sizes if len(sizes) > 1 else sizes[0])).shape
    return broadcasting(Tensor.expand_as, (input, input.local.new_empty(()).expand(shape)), {})


def repeat(input: Patch, *counts: Any, repeats: Sequence[int] | None = None) -> Patch:
    times = repeats or (counts if len(counts) > 1 else counts[0])
    if any(times[axis] != 1 for axis in input.axes):
        raise refusal("`repeat` along the rows or columns")
    return input.showing(input.shown.repeat(*times))


def pad(
    input: Patch, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Patch:
    others = [*map(int, pad), *[0] * (2 * input.local.ndim - len(pad))]
    margins = [(others[-2 * axis - 2], others[-2 * axis - 1]) for axis in input.axes]
    for axis in input.axes:
        others[-2 * axis - 2 : -2 * axis] = 0, 0
    if mode == "constant":
        padded = windows.pad_with(input, margins, value or 0)
        return padded.showing(functional.pad(padded.shown, others, value=value))
    if any(others):
        raise refusal(f"{mode} padding of the channels")
    return resampling.pad_from_inside(input, margins, mode)
