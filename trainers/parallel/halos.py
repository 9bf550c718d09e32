"""Images cut into tiles, and fetching from the neighbours what a sliding window needs."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rungway.trainers.parallel.boxes import (
    Box,
    covers,
    extent,
    is_empty,
    overlap,
    shares,
    whole,
    within,
)
from rungway.trainers.parallel.layout import LayoutError
from rungway.trainers.parallel.network import Exchange, Group, Message

Size = tuple[int, ...]  # of a whole image: rows and columns


@dataclass(frozen=True)
class Grid:
    """The tiles of one stage. Without `ranks` it is a rehearsal, in which halos stay blank."""

    shape: tuple[int, int]
    index: int
    fused_layers: int = 1
    ranks: tuple[int, ...] | None = None
    group: Group = None

    def owned(self, size: Size) -> tuple[Box, ...]:
        """Each tile's own part. It depends on the size alone, so that residual branches line up."""
        return _tiles(self.shape, size)


@functools.lru_cache(maxsize=256)
def _tiles(shape: tuple[int, int], size: Size) -> tuple[Box, ...]:
    if size[0] < shape[0] or size[1] < shape[1]:
        raise LayoutError(
            f"an image of {size[0]} x {size[1]} is too small for {shape[0]} x {shape[1]} tiles; "
            "use fewer, or list `stages` that split the batch from here on"
        )
    return tuple(itertools.product(*map(shares, size, shape)))


class Patch(NamedTuple):
    """This rank's part of a batch of images. `regions` says which part every rank holds.

    Under fused halos, a region is larger than the tile that its rank owns.
    """

    local: Tensor
    size: Size
    regions: tuple[Box, ...]
    grid: Grid

    def cropped(self, regions: tuple[Box, ...]) -> "Patch":
        if regions == self.regions:
            return self
        at = self.grid.index
        return self._replace(
            local=self.local[within(regions[at], self.regions[at])], regions=regions
        )

    def own(self) -> "Patch":
        return self.cropped(self.grid.owned(self.size))


class Window(NamedTuple):
    """A sliding window along one axis."""

    span: int  # the kernel, dilated
    stride: int
    before: int  # padding
    outputs: int

    def reach(self, outputs: range) -> range:
        """The inputs that these outputs read; some may be padding."""
        first, last = (n * self.stride - self.before for n in (outputs.start, outputs.stop - 1))
        return range(first, last + self.span)

    def computable(self, inputs: range, length: int) -> range:
        start = -(-(inputs.start + self.before) // self.stride) if inputs.start > 0 else 0
        stop = (inputs.stop + self.before - self.span) // self.stride + 1
        return range(start, min(stop, self.outputs) if inputs.stop < length else self.outputs)


class _Route(NamedTuple):
    """How one rank's target is filled: from its own region, and from others' tiles."""

    held: Box
    target: Box
    fill: float
    kept: Box
    outgoing: list[tuple[int, Box]]
    incoming: list[tuple[int, Box]]
    strips: list[Tensor]

    def assemble(self, local: Tensor) -> Tensor:
        assembled = local.new_full((*local.shape[:2], *extent(self.target)), self.fill)
        assembled[within(self.kept, self.target)] = local[within(self.kept, self.held)]
        for (_, box), strip in zip(self.incoming, self.strips, strict=True):
            assembled[within(box, self.target)] = strip
        return assembled


def _swap(
    source: Tensor, held: Box, outgoing: list[tuple[int, Box]], incoming: list[tuple[int, Box]]
) -> list[Tensor]:
    messages = [Message(peer, source[within(box, held)]) for peer, box in outgoing]
    expected = [(peer, (*source.shape[:2], *extent(box))) for peer, box in incoming]
    return Exchange(messages, expected, source.dtype, source.device).wait()


class _Fetch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, route: _Route) -> Tensor:
        ctx.route = route._replace(strips=[])
        route.strips.extend(_swap(local, route.held, route.outgoing, route.incoming))
        return route.assemble(local)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        """A halo's gradient goes back to its owner. Without that, only the loss would be right."""
        route, (gradient,) = ctx.route, gradients
        returned = _swap(gradient, route.target, route.incoming, route.outgoing)
        own = gradient.new_zeros((*gradient.shape[:2], *extent(route.held)))
        own[within(route.kept, route.held)] = gradient[within(route.kept, route.target)]
        for (_, box), strip in zip(route.outgoing, returned, strict=True):
            own[within(box, route.held)] += strip
        return own, None


def _route(patch: Patch, targets: list[Box], fill: float, exchanges: bool) -> _Route:
    grid, at = patch.grid, patch.grid.index
    route = _Route(patch.regions[at], targets[at], fill, (), [], [], [])
    owned = grid.owned(patch.size)
    if exchanges and grid.ranks:
        for other, rank in enumerate(grid.ranks):
            for parts, box in (
                (route.outgoing, overlap(owned[at], targets[other])),
                (route.incoming, overlap(owned[other], targets[at])),
            ):
                if other != at and not is_empty(box):
                    parts.append((rank, box))
    return route._replace(kept=overlap(owned[at] if exchanges else route.held, route.target))


def gather(patch: Patch) -> Tensor:
    """The whole images, on every rank."""
    route = _route(patch, [whole(patch.size)] * len(patch.regions), 0, exchanges=True)
    gathered: Tensor = _Fetch.apply(patch.local, route)  # type: ignore[no-untyped-call]
    return gathered


def _neighbourhood(grid: Grid, size: Size) -> list[Box]:
    """For each tile, itself with the tiles around it."""
    axes = [
        [
            range(cut[max(n - 1, 0)].start, cut[min(n + 1, len(cut) - 1)].stop)
            for n in range(len(cut))
        ]
        for cut in map(shares, size, grid.shape)
    ]
    return list(itertools.product(*axes))


def _widened(patch: Patch, needs: list[Box], windows: tuple[Window, ...]) -> list[Box]:
    """What one exchange fetches: this layer's halo, and as much again for each fused layer."""
    margins = [(patch.grid.fused_layers - 1) * (w.span // 2) * w.stride for w in windows]
    regions = []
    for need, near in zip(needs, _neighbourhood(patch.grid, patch.size), strict=True):
        if not covers(near, need):
            rows, columns = extent(patch.grid.owned(patch.size)[-1])
            raise LayoutError(
                f"a tile of {rows} x {columns} is smaller than the halo of a window of "
                f"{windows[0].span} x {windows[1].span}; use fewer tiles, or larger images"
            )
        wide = (
            range(span.start - by, span.stop + by) for span, by in zip(need, margins, strict=True)
        )
        regions.append(overlap(tuple(wide), near))
    return regions


def slide(
    patch: Patch, windows: tuple[Window, ...], fill: float, operation: Callable[[Tensor], Tensor]
) -> Patch:
    """Apply a windowed `operation`, which must not pad. Outside the image, inputs are `fill`."""
    size = tuple(window.outputs for window in windows)

    def reach(outputs: Box) -> Box:
        return tuple(map(Window.reach, windows, outputs))

    outputs = patch.grid.owned(size)
    needs = [overlap(reach(box), whole(patch.size)) for box in outputs]
    exchanges = not all(map(covers, patch.regions, needs))
    inputs = _widened(patch, needs, windows) if exchanges else patch.regions
    if patch.grid.fused_layers > 1 and not any(map(is_empty, needs)):
        outputs = tuple(tuple(map(Window.computable, windows, box, patch.size)) for box in inputs)
    route = _route(patch, [reach(box) for box in outputs], fill, exchanges)
    if not exchanges and covers(route.held, route.target):
        return Patch(
            operation(patch.local[within(route.target, route.held)]), size, outputs, patch.grid
        )
    assembled = _Fetch.apply(patch.local, route)  # type: ignore[no-untyped-call]
    with _saving_strips_only(assembled, route, patch.local):
        return Patch(operation(assembled), size, outputs, patch.grid)


def _saving_strips_only(
    assembled: Tensor, route: _Route, local: Tensor
) -> contextlib.AbstractContextManager[object]:
    """The layer before has saved the tile already. Saving a padded copy too would add half."""
    address, shape, tile = assembled.data_ptr(), assembled.shape, local.detach()

    def pack(saved: Tensor) -> Tensor | None:
        return None if (saved.data_ptr(), saved.shape) == (address, shape) else saved.detach()

    def unpack(packed: Tensor | None) -> Tensor:
        return route.assemble(tile) if packed is None else packed

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
