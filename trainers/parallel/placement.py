"""Which part of a micro-batch each rank of a chunk holds, and what passes between two chunks."""

import functools
from typing import NamedTuple

from rungway.trainers.parallel.boxes import Box, is_empty, overlap, shares, whole
from rungway.trainers.parallel.halos import Grid
from rungway.trainers.parallel.layout import Layout
from rungway.trainers.parallel.plans import ChunkPlan
from rungway.trainers.parallel.tracing.trace import Activation, ActivationSpec


class ChunkTransfer(NamedTuple):
    """A box of an activation that one rank of a chunk owns and one rank of the next needs."""

    below: int
    above: int
    box: Box


class Crossing(NamedTuple):
    """How one activation crosses a cut, in the coordinates of its data replica."""

    below: list[Box]
    """What each rank of the earlier chunk has of it."""
    above: list[Box]
    transfers: list[ChunkTransfer]


def samples_of_ranks(layout: Layout, chunk: int, plan: ChunkPlan, samples: int) -> list[range]:
    """Return the samples on which each rank of a chunk works, which may be none."""
    ranks = layout.stage_of(chunk).ranks
    return [range(samples)] * ranks if plan.is_tiled else list(shares(samples, ranks))


def _box(spec: ActivationSpec, samples: range) -> Box:
    return tuple(
        range(samples.start * size, samples.stop * size) if dim in spec.sample_dims else range(size)
        for dim, size in enumerate(spec.shape)
    )


def _tile(box: Box, spec: ActivationSpec, grid: Grid) -> Box:
    return (*box[:2], *grid.owned(spec.shape[2:])[grid.index])


def input_box(
    spec: ActivationSpec, activation: Activation, samples: range, grid: Grid | None
) -> Box:
    """Return what a rank needs of an activation that enters its chunk."""
    box = _box(spec, samples)
    return _tile(box, spec, grid) if grid and activation.is_image else box


@functools.lru_cache(maxsize=256)
def crossings(
    layout: Layout,
    chunk: int,
    plans: tuple[ChunkPlan, ChunkPlan],
    specs: tuple[ActivationSpec, ...],
    samples: int,
) -> list[Crossing]:
    """Return how each output of a chunk reaches the next chunk. `plans` are those two."""
    # A rank with no sample of its own computes on the first, so that it joins the collectives.
    below, above = (
        [own or range(1) for own in samples_of_ranks(layout, chunk + n, plan, samples)]
        for n, plan in enumerate(plans)
    )
    if not (plans[0].is_tiled or plans[1].is_tiled) and len(below) == len(above):
        alike = ([_box(spec, own) for own in below] for spec in specs)
        return [
            Crossing(boxes, boxes, [ChunkTransfer(at, at, box) for at, box in enumerate(boxes)])
            for boxes in alike
        ]
    found = []
    for number, spec in zip(plans[0].outputs, specs, strict=True):
        held = [_box(spec, own) for own in below]
        owned = dict(enumerate(_box(spec, own) for own in shares(samples, len(below))))
        if spec.is_tile:
            shape = layout.grid(len(below))
            held = [_tile(box, spec, Grid(shape, at)) for at, box in enumerate(held)]
            owned = dict(enumerate(held))
        elif not spec.sample_dims:
            owned = {0: whole(spec.shape)}
        activation = plans[0].trace.activations[number]
        grids = [Grid(layout.grid(len(above)), at) for at in range(len(above))]
        needed = [
            input_box(spec, activation, own, grid if plans[1].is_tiled else None)
            for own, grid in zip(above, grids, strict=True)
        ]
        every = (
            ChunkTransfer(sender, receiver, overlap(source, target))
            for sender, source in owned.items()
            for receiver, target in enumerate(needed)
        )
        found.append(Crossing(held, needed, [each for each in every if not is_empty(each.box)]))
    return found
