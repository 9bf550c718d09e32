"""Where each rank of a gang sits, once Ray has placed its actors."""

from collections.abc import Sequence
from typing import NamedTuple

from rungway.common.protocol import GangPlacement


class RankPlacement(NamedTuple):
    node: str
    devices: str  # the actor's own CUDA_VISIBLE_DEVICES


def places(berths: Sequence[RankPlacement], gpus: float) -> list[GangPlacement]:
    """In the berths' order. The ranks of a node are consecutive, as neighbours talk the most."""
    nodes = list(dict.fromkeys(berth.node for berth in berths))
    order = sorted(range(len(berths)), key=lambda at: nodes.index(berths[at].node))
    found = []
    for at, berth in enumerate(berths):
        mates = [other for other in order if berths[other].node == berth.node]
        # LOCAL_RANK must name a rank's GPU. With one each, all see their node's, as under torchrun.
        devices = ",".join(berths[mate].devices for mate in mates) if gpus == 1 else berth.devices
        place = GangPlacement(
            rank=order.index(at),
            size=len(berths),
            local_rank=mates.index(at) if gpus in (0, 1) else 0,
            local_size=len(mates),
            node_rank=nodes.index(berth.node),
            devices=devices,
        )
        found.append(place)
    return found
