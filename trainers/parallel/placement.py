"""Which part of a micro-batch each rank of a chunk holds, and what passes between two chunks."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from rungway.trainers.parallel.blocks import ActivationSpec
from rungway.trainers.parallel.boxes import Box, is_empty, overlap, shares, whole
from rungway.trainers.parallel.halos import Grid
from rungway.trainers.parallel.layout import Layout
from rungway.trainers.parallel.planning import ChunkPlan


class LocalPart(NamedTuple):
    """One rank's part of one micro-batch, in the coordinates of its data replica."""

    input: Box
    output: Box  # the part that it owns of the samples that it computes
    owns_samples: bool


class ChunkTransfer(NamedTuple):
    """A box that one rank of a chunk owns and one rank of the next chunk needs."""

    sender: int
    receiver: int
    box: Box


def _box(samples: range, activation: ActivationSpec, tile: Box | None = None) -> Box:
    return (
        (samples, *whole(activation.shape))
        if tile is None
        else (samples, range(activation.shape[0]), *tile)
    )


@functools.lru_cache(maxsize=256)
def parts(layout: Layout, chunk: int, plan: ChunkPlan, samples: int) -> list[LocalPart]:
    """Return the part of a micro-batch that each rank of a chunk computes."""
    stage_ranks = layout.stage_of(chunk).ranks
    by_batch = shares(samples, stage_ranks)
    if not plan.is_tiled:
        # A rank with no sample of its own computes on the first, so that it joins the collectives.
        return [
            LocalPart(
                _box(own or range(1), plan.input), _box(own or range(0), plan.output), bool(own)
            )
            for own in by_batch
        ]
    grid, everything = Grid(layout.grid(stage_ranks), 0), range(samples)
    inputs = [_box(everything, plan.input, tile) for tile in grid.owned(plan.input.shape[1:])]
    outputs = [_box(own, plan.output) for own in by_batch]
    if plan.gives_tiles:
        outputs = [_box(everything, plan.output, t) for t in grid.owned(plan.output.shape[1:])]
    return [LocalPart(input, output, True) for input, output in zip(inputs, outputs, strict=True)]


def transfers(senders: Sequence[LocalPart], receivers: Sequence[LocalPart]) -> list[ChunkTransfer]:
    """Return the transfers that turn one chunk's outputs into the next chunk's inputs."""
    every = (
        ChunkTransfer(sender, receiver, overlap(source.output, target.input))
        for sender, source in enumerate(senders)
        for receiver, target in enumerate(receivers)
    )
    return [transfer for transfer in every if not is_empty(transfer.box)]
