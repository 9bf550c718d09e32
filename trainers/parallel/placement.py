"""Which part of a micro-batch each rank of a piece holds, and the messages between two pieces."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from rungway.trainers.parallel.blocks import Flow
from rungway.trainers.parallel.boxes import Box, is_empty, overlap, shares, whole
from rungway.trainers.parallel.halos import Grid
from rungway.trainers.parallel.layout import Layout
from rungway.trainers.parallel.planning import PiecePlan


class Part(NamedTuple):
    """One rank's work on one micro-batch, in the coordinates of its data replica."""

    input: Box
    output: Box  # what it owns, of the samples that it computes
    owns_samples: bool


class Link(NamedTuple):
    """A box that one member of a piece owns, and a member of the next needs."""

    sender: int
    receiver: int
    box: Box


def _box(samples: range, flow: Flow, tile: Box | None = None) -> Box:
    return (samples, *whole(flow.shape)) if tile is None else (samples, range(flow.shape[0]), *tile)


@functools.lru_cache(maxsize=256)
def parts(layout: Layout, piece: int, plan: PiecePlan, samples: int) -> list[Part]:
    members = layout.stage_of(piece).ranks
    by_batch = shares(samples, members)
    if not plan.is_tiled:
        # With no sample of its own, a rank computes on the first, so as to join the collectives.
        return [
            Part(_box(own or range(1), plan.input), _box(own or range(0), plan.output), bool(own))
            for own in by_batch
        ]
    grid, everything = Grid(layout.grid(members), 0), range(samples)
    inputs = [_box(everything, plan.input, tile) for tile in grid.owned(plan.input.shape[1:])]
    outputs = [_box(own, plan.output) for own in by_batch]
    if plan.gives_tiles:
        outputs = [_box(everything, plan.output, t) for t in grid.owned(plan.output.shape[1:])]
    return [Part(input, output, True) for input, output in zip(inputs, outputs, strict=True)]


def links(senders: Sequence[Part], receivers: Sequence[Part]) -> list[Link]:
    every = (
        Link(sender, receiver, overlap(source.output, target.input))
        for sender, source in enumerate(senders)
        for receiver, target in enumerate(receivers)
    )
    return [link for link in every if not is_empty(link.box)]
