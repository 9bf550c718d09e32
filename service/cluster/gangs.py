"""Numbers the ranks of a gang, once Ray has placed its actors."""

from collections.abc import Sequence
from typing import NamedTuple

from rungway.common.protocol import GangPlacement


class RankPlacement(NamedTuple):
    node: str
    devices: str  # the actor's own CUDA_VISIBLE_DEVICES
    numbers: tuple[int, ...] = ()  # of the same GPUs, among those that Ray has on the node


def assign_ranks(placements: Sequence[RankPlacement], gpus: float) -> list[GangPlacement]:
    """Give each actor a rank. A node's ranks are consecutive, as neighbours talk the most."""
    nodes = list(dict.fromkeys(placement.node for placement in placements))
    order = sorted(range(len(placements)), key=lambda at: nodes.index(placements[at].node))
    found = []
    for at, placement in enumerate(placements):
        neighbours = [other for other in order if placements[other].node == placement.node]
        # LOCAL_RANK must name a rank's GPU. With one each, all see their node's, as under torchrun.
        # But a process can use only one MIG slice, so there it sees only its own.
        sees_all = gpus == 1 and not any("MIG-" in placements[each].devices for each in neighbours)
        devices = (
            ",".join(placements[each].devices for each in neighbours)
            if sees_all
            else placement.devices
        )
        place = GangPlacement(
            rank=order.index(at),
            size=len(placements),
            local_rank=neighbours.index(at) if sees_all or not gpus else 0,
            local_size=len(neighbours),
            node_rank=nodes.index(placement.node),
            devices=devices,
        )
        found.append(place)
    return found
