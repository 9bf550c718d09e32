"""Spatial parallelism: images cut into tiles, and the halo exchange between neighbouring tiles."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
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
from rungway.trainers.parallel.distributed import Exchange, Group, Message
from rungway.trainers.parallel.layout import LayoutError

Size = tuple[int, ...]  # of a whole image: rows and columns
LAST = (-2, -1)


def refusal(what: str) -> LayoutError:
    """Return the error for an operation that has no rule for tiles."""
    return LayoutError(
        f"{what} cannot be split into tiles; list `stages` that split the batch from here on"
    )


def _moved(tensor: Tensor, source: tuple[int, ...], destination: tuple[int, ...]) -> Tensor:
    return tensor if source == destination else tensor.movedim(source, destination)


@dataclass(frozen=True)
class Grid:
    """The tiles of one stage. Without `ranks` it serves for a dry run, and halos stay blank."""

    shape: tuple[int, int]
    index: int
    fused_layers: int = 1
    ranks: tuple[int, ...] | None = None
    group: Group = None

    def owned(self, size: Size) -> tuple[Box, ...]:
        """Return the region that each tile owns.

        The regions depend only on the image's size, so residual branches line up.
        """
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
    """This rank's part of a batch of images. `regions` lists the part that each rank holds.

    Under fused halos, a region is larger than the tile that its rank owns. The rows and columns
    come last in `local`, whereas the model sees them at `axes`, which count from the end.
    """

    local: Tensor
    size: Size
    regions: tuple[Box, ...]
    grid: Grid
    axes: tuple[int, ...] = LAST

    @property
    def shown(self) -> Tensor:
        """The local part, with its dimensions in the order in which the model sees them."""
        return _moved(self.local, LAST, self.axes)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that the model sees."""
        shape = list(self.local.shape[:-2])
        for dim, length in sorted(zip(self.axes, self.size, strict=True)):
            shape.insert(dim + self.local.ndim, length)
        return tuple(shape)

    @property
    def is_image(self) -> bool:
        """Whether its dimensions are samples, channels, rows and columns."""
        return self.axes == LAST and self.local.ndim == 4

    def showing(self, shown: Tensor, axes: Sequence[int] | None = None) -> "Patch":
        """Return a patch of the same regions, whose rows and columns are at `axes` in `shown`."""
        at = tuple(dim % shown.ndim - shown.ndim for dim in axes or self.axes)
        return self._replace(local=_moved(shown, at, LAST), axes=at)

    def cropped(self, regions: tuple[Box, ...]) -> "Patch":
        if regions == self.regions:
            return self
        at = self.grid.index
        return self._replace(
            local=self.local[within(regions[at], self.regions[at])], regions=regions
        )

    def own(self) -> "Patch":
        """Crop the patch to the tile that this rank owns."""
        return self.cropped(self.grid.owned(self.size))


class Window(NamedTuple):
    """A sliding window along one axis."""

    span: int  # the size of the dilated kernel
    stride: int
    before: int  # padding
    outputs: int

    def reach(self, outputs: range) -> range:
        """Return the inputs that these outputs read, some of which may be padding."""
        first, last = (n * self.stride - self.before for n in (outputs.start, outputs.stop - 1))
        return range(first, last + self.span)

    def computable(self, inputs: range, length: int) -> range:
        """Return the outputs that can be computed from these inputs of an axis of `length`."""
        start = -(-(inputs.start + self.before) // self.stride) if inputs.start > 0 else 0
        stop = (inputs.stop + self.before - self.span) // self.stride + 1
        return range(
            max(start, 0), min(stop, self.outputs) if inputs.stop < length else self.outputs
        )


class _HaloPlan(NamedTuple):
    """How one rank fills its target box from its own region and from other ranks' tiles."""

    held: Box
    target: Box
    fill: float
    kept: Box
    outgoing: list[tuple[int, Box]]
    incoming: list[tuple[int, Box]]
    strips: list[Tensor]
    group: Group

    def assemble(self, local: Tensor) -> Tensor:
        assembled = local.new_full((*local.shape[:-2], *extent(self.target)), self.fill)
        assembled[within(self.kept, self.target)] = local[within(self.kept, self.held)]
        for (_, box), strip in zip(self.incoming, self.strips, strict=True):
            assembled[within(box, self.target)] = strip
        return assembled


def _swap(
    source: Tensor,
    held: Box,
    outgoing: list[tuple[int, Box]],
    incoming: list[tuple[int, Box]],
    group: Group,
) -> list[Tensor]:
    messages = [Message(peer, source[within(box, held)]) for peer, box in outgoing]
    expected = [(peer, (*source.shape[:-2], *extent(box)), source.dtype) for peer, box in incoming]
    return Exchange(messages, expected, source.device, group).wait()


class _HaloExchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, plan: _HaloPlan) -> Tensor:
        ctx.plan = plan._replace(strips=[])
        plan.strips.extend(_swap(local, plan.held, plan.outgoing, plan.incoming, plan.group))
        return plan.assemble(local)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        """Send each halo's gradient back to the rank that owns those pixels."""
        plan, (gradient,) = ctx.plan, gradients
        returned = _swap(gradient, plan.target, plan.incoming, plan.outgoing, plan.group)
        own = gradient.new_zeros((*gradient.shape[:-2], *extent(plan.held)))
        own[within(plan.kept, plan.held)] = gradient[within(plan.kept, plan.target)]
        for (_, box), strip in zip(plan.outgoing, returned, strict=True):
            own[within(box, plan.held)] += strip
        return own, None


def _plan_halo(patch: Patch, targets: list[Box], fill: float, exchanges: bool) -> _HaloPlan:
    grid, at = patch.grid, patch.grid.index
    plan = _HaloPlan(patch.regions[at], targets[at], fill, (), [], [], [], grid.group)
    owned = grid.owned(patch.size)
    if exchanges and grid.ranks:
        for other, rank in enumerate(grid.ranks):
            for parts, box in (
                (plan.outgoing, overlap(owned[at], targets[other])),
                (plan.incoming, overlap(owned[other], targets[at])),
            ):
                if other != at and not is_empty(box):
                    parts.append((rank, box))
    return plan._replace(kept=overlap(owned[at] if exchanges else plan.held, plan.target))


def gather(patch: Patch) -> Tensor:
    """Return the whole images on every rank."""
    plan = _plan_halo(patch, [whole(patch.size)] * len(patch.regions), 0, exchanges=True)
    gathered: Tensor = _HaloExchange.apply(patch.local, plan)  # type: ignore[no-untyped-call]
    return _moved(gathered, LAST, patch.axes)


def _neighbourhood(grid: Grid, size: Size) -> list[Box]:
    """Return for each tile the box that covers it and the tiles around it."""
    axes = [
        [
            range(cut[max(n - 1, 0)].start, cut[min(n + 1, len(cut) - 1)].stop)
            for n in range(len(cut))
        ]
        for cut in map(shares, size, grid.shape)
    ]
    return list(itertools.product(*axes))


def _fused_regions(patch: Patch, needs: list[Box], windows: tuple[Window, ...]) -> list[Box]:
    """Return the regions to fetch: this layer's halo, and as much again for each fused layer."""
    if all(window.span == 1 for window in windows):
        return needs  # Padding and cropping have no halo, but may move pixels past a neighbour.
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
    inputs = _fused_regions(patch, needs, windows) if exchanges else patch.regions
    if patch.grid.fused_layers > 1 and not any(map(is_empty, needs)):
        outputs = tuple(tuple(map(Window.computable, windows, box, patch.size)) for box in inputs)
    local = apply_to(patch, [reach(box) for box in outputs], operation, fill)
    return patch._replace(local=local, size=size, regions=outputs)


def apply_to(
    patch: Patch, boxes: list[Box], operation: Callable[[Tensor], Tensor], fill: float = 0
) -> Tensor:
    """Return `operation` of this rank's box of the image. `boxes` has the box of every rank."""
    needs = (overlap(box, whole(patch.size)) for box in boxes)
    exchanges = not all(map(covers, patch.regions, needs))
    plan = _plan_halo(patch, boxes, fill, exchanges)
    if not exchanges and covers(plan.held, plan.target):
        return operation(patch.local[within(plan.target, plan.held)])
    assembled = _HaloExchange.apply(patch.local, plan)  # type: ignore[no-untyped-call]
    with _saving_strips_only(assembled, plan, patch.local):
        return operation(assembled)


def _saving_strips_only(
    assembled: Tensor, plan: _HaloPlan, local: Tensor
) -> contextlib.AbstractContextManager[object]:
    """Make autograd save only the halo strips, and rebuild the padded input from them.

    The previous layer has already saved the tile, so a padded copy would take half as much memory
    again.
    """
    if torch._C._autograd._top_saved_tensors_default_hooks(True):
        # torch's checkpoint reruns a block up to its last saved tensor, so ranks must save alike.
        return contextlib.nullcontext()
    address, shape, tile = assembled.data_ptr(), assembled.shape, local.detach()

    def pack(saved: Tensor) -> Tensor | None:
        return None if (saved.data_ptr(), saved.shape) == (address, shape) else saved.detach()

    def unpack(packed: Tensor | None) -> Tensor:
        return plan.assemble(tile) if packed is None else packed

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)
