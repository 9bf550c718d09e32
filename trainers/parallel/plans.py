"""The chunks into which a layout cuts a traced model."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from rungway.trainers.parallel.cuts import position_of, takes_an_image, why_not
from rungway.trainers.parallel.layout import Layout, LayoutError
from rungway.trainers.parallel.tracing.trace import Node, Trace


@dataclass(frozen=True)
class ChunkPlan:
    """One model chunk: a run of nodes, with the activations that enter and leave it."""

    trace: Trace
    blocks: range
    nodes: range
    is_first: bool
    is_last: bool
    is_tiled: bool = False
    is_compiled: bool = False

    @functools.cached_property
    def inputs(self) -> tuple[int, ...]:
        return () if self.is_first else self.trace.crossing(self.nodes.start)

    @functools.cached_property
    def outputs(self) -> tuple[int, ...]:
        return () if self.is_last else self.trace.crossing(self.nodes.stop)

    @property
    def own_nodes(self) -> list[Node]:
        return self.trace.nodes[self.nodes.start : self.nodes.stop]

    @functools.cached_property
    def normalizes(self) -> bool:
        return any(node.normalizes for node in self.own_nodes)

    @property
    def weights(self) -> set[str]:
        return {name for node in self.own_nodes for name in node.weights}

    @property
    def pixels(self) -> int:
        """The pixels of the largest image that enters it, in the trace."""
        entering = (self.trace.activations[n] for n in self.trace.crossing(self.nodes.start))
        return max((math.prod(each.shape[2:]) for each in entering if each.is_image), default=1)

    @property
    def block_names(self) -> list[str]:
        return [node.name for node in self.own_nodes if node.is_block]

    @functools.cached_property
    def reads_the_batch(self) -> bool:
        """Whether it must load the samples. The middle of a plain chain of blocks need not."""
        passes_it_on = any(
            node.results[place] is None for node in self.trace.nodes for place in node.passed
        )
        return self.is_first or self.is_last or passes_it_on or not self.trace.is_chain


def plan_chunks(trace: Trace, cuts: Sequence[int], layout: Layout) -> list[ChunkPlan]:
    """Plan the chunks between these cuts, each of which is the number of blocks before it."""
    positions = [0]
    for cut in cuts:
        if (position := position_of(trace, cut, layout)) is None:
            after = trace.describe(trace.calls[max(cut - 1, 0)])
            raise LayoutError(f"no cut can follow {after}: {why_not(trace, cut, layout)}")
        positions.append(position)
    blocks = itertools.pairwise([0, *cuts, len(trace.calls)])
    nodes = itertools.pairwise([*positions, len(trace.nodes)])
    return [
        ChunkPlan(
            *(trace, range(*own_blocks), range(*own_nodes), chunk == 0, chunk == len(cuts)),
            is_tiled=_is_tiled(trace, chunk, own_nodes[0], layout),
        )
        for chunk, (own_blocks, own_nodes) in enumerate(zip(blocks, nodes, strict=True))
    ]


def _is_tiled(trace: Trace, chunk: int, position: int, layout: Layout) -> bool:
    stage = layout.stage_of(chunk)
    if not (stage.splits_image and stage.ranks > 1):
        return False
    if takes_an_image(trace, position):
        return True
    # Past the last image, the ranks that `spatial` gives every stage split the batch instead.
    if chunk == 0 or layout.lists_stages:
        raise LayoutError(
            f"{trace.describe(position)} takes samples which are not images of (channels, height, "
            "width) to cut into tiles; split the batch instead"
        )
    return False
