"""Operations that treat each pixel apart, so that a tile needs nothing from the others."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from rungway.trainers.parallel.boxes import overlap
from rungway.trainers.parallel.halos import Patch, gather, refusal

Function = Callable[..., Any]


def _is_patch(value: Any) -> bool:
    return isinstance(value, Patch)


def patches_in(value: Any) -> list[Patch]:
    return list(filter(_is_patch, tree_leaves(value, is_leaf=_is_patch)))


def map_patches(change: Callable[[Patch], Any], value: Any) -> Any:
    return tree_map(lambda v: change(v) if _is_patch(v) else v, value, is_leaf=_is_patch)


def on_whole_images(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Gather the tiles among the arguments, and call the function on every rank."""
    args, kwargs = map_patches(gather, (args, kwargs))
    return function(*args, **kwargs)


def broadcasting(
    function: Function, args: Any, kwargs: Any, axes: Sequence[int] | None = None
) -> Any:
    """Call a function whose tensors broadcast. Whole ones are cut to match the tiles.

    `axes` says where the results have their rows and columns, if not where the tiles do.
    """
    leaves = tree_leaves((args, kwargs), is_leaf=_is_patch)
    first, *others = patches = list(filter(_is_patch, leaves))
    if any(patch.axes != first.axes for patch in others):
        raise refusal(f"`{function.__name__}` of images whose dimensions are in different orders")
    shapes = [leaf.shape for leaf in leaves if isinstance(leaf, Tensor)]
    if any(patch.size != first.size for patch in others) or any(
        len(shape) >= -dim and shape[dim] not in (1, length)
        for shape in shapes
        for dim, length in zip(first.axes, first.size, strict=True)
    ):  # A tiled image of one row or column is itself broadcast.
        return on_whole_images(function, *args, **kwargs)
    regions = tuple(
        functools.reduce(overlap, held) for held in zip(*(p.regions for p in patches), strict=True)
    )

    def local(operand: Any) -> Any:
        if isinstance(operand, Patch):
            return operand.cropped(regions).shown
        if isinstance(operand, Tensor):
            for dim, span in zip(first.axes, regions[first.grid.index], strict=True):
                if operand.ndim >= -dim and operand.shape[dim] > 1:
                    operand = operand.narrow(dim, span.start, len(span))
        return operand

    args, kwargs = tree_map(local, (args, kwargs), is_leaf=_is_patch)
    like = first._replace(regions=regions)
    return tree_map(lambda part: like.showing(part, axes), function(*args, **kwargs))


def with_weights(function: Function, input: Patch, /, *args: Any, **kwargs: Any) -> Patch:
    """Call a function of one tile, whose other arguments do not depend on the pixel."""
    if patches_in((args, kwargs)):
        raise refusal(f"`{function.__name__}` with an image as its weight")
    return input.showing(function(input.shown, *args, **kwargs))


def from_the_end(dims: int | Sequence[int] | None, ndim: int) -> list[int]:
    """Return a `dim` argument as negative numbers. None and an empty list mean all dimensions."""
    listed = [dims] if isinstance(dims, int) else dims or range(ndim)
    return sorted(dim % ndim - ndim for dim in listed)


def axes_without(patch: Patch, dims: Sequence[int]) -> list[int]:
    """Return where the rows and columns are once some other dimensions are gone."""
    return [axis + sum(dim > axis for dim in dims) for axis in patch.axes]
