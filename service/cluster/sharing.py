"""Shares the cluster by priority, then in proportion to weight, around what is running."""

import functools
import heapq
from collections import Counter, deque
from collections.abc import Mapping
from typing import NamedTuple

from rungway.service.cluster.resources import FreeResources, RankNodes, Size


class ResourceRequest(NamedTuple):
    size: Size
    demand: int
    ranks: int = 1
    priority: int = 0
    weight: float = 1
    held: tuple[tuple[str, RankNodes], ...] = ()
    """Its workers and where they are, the busiest first."""
    sizes: tuple[Size, ...] = ()
    """The sizes of those workers, if they differ. `size` and `ranks` then describe the next."""

    def size_of(self, position: int) -> Size:
        return self.sizes[position] if position < len(self.sizes) else self.size

    def ranks_of(self, position: int) -> int:
        return len(self.held[position][1]) if position < len(self.sizes) else self.ranks

    @property
    def placements(self) -> list[tuple[str, Size, RankNodes]]:
        return [
            (worker, self.size_of(at), rank_nodes)
            for at, (worker, rank_nodes) in enumerate(self.held)
        ]


class Allocation(NamedTuple):
    kept: frozenset[str]
    """The workers that stay. All others are to leave."""
    launches: tuple[tuple[int, RankNodes], ...]
    """Requests, by index, for which there is room now."""
    served: frozenset[int]
    """Requests that have a worker, or will once others have left."""


def _grant_order(requests: tuple[ResourceRequest, ...], nodes: Mapping[str, Size]) -> list[int]:
    """Return the order in which requests get workers, as if the cluster were empty.

    Next is always the request with the smallest dominant share, divided by its weight. One that no
    longer fits drops out, and smaller ones fill the gaps.
    """
    room, order, taken = FreeResources(nodes), [], [0.0] * len(requests)
    cpus, gpus = sum(s.cpus for s in nodes.values()), sum(s.gpus for s in nodes.values())
    queue = [(-r.priority, 0.0, index, 0) for index, r in enumerate(requests) if r.demand]
    heapq.heapify(queue)
    while queue:
        urgency, _, index, count = heapq.heappop(queue)
        request = requests[index]
        size, ranks = request.size_of(count), request.ranks_of(count)
        if (rank_nodes := room.find(size, ranks)) and room.take(size, rank_nodes):
            order.append(index)
            taken[index] += ranks * max(size.cpus / cpus, size.gpus / (gpus or 1))
            if count + 1 < request.demand:
                share = round(taken[index] / request.weight, 12)
                heapq.heappush(queue, (urgency, share, index, count + 1))
    return order


@functools.lru_cache(maxsize=64)
def has_room_for(
    requests: tuple[ResourceRequest, ...],
    sizes: tuple[tuple[str, Size], ...],
    index: int,
    ranks: int,
) -> bool:
    """Return whether all workers of one request could have `ranks`, at no cost to any other."""
    larger = (*requests[:index], requests[index]._replace(ranks=ranks), *requests[index + 1 :])
    before, after = (Counter(_grant_order(each, dict(sizes))) for each in (requests, larger))
    return after == before and after[index] == requests[index].demand


@functools.lru_cache(maxsize=1)
def plan(
    requests: tuple[ResourceRequest, ...],
    sizes: tuple[tuple[str, Size], ...],
    leaving: tuple[tuple[Size, RankNodes], ...] = (),
) -> Allocation:
    """Decide which workers stay and which start.

    Of equal requests, the earlier goes first. `leaving` workers still take up room.
    """
    nodes = dict(sizes)
    order = _grant_order(requests, nodes)
    granted = Counter(order)
    entitled = [deque(r.placements[: granted[index]]) for index, r in enumerate(requests)]
    now = FreeResources(
        nodes, [*leaving, *(placement[1:] for r in requests for placement in r.placements)]
    )
    soon = FreeResources(nodes, [placement[1:] for own in entitled for placement in own])
    planned, kept, launches = FreeResources(nodes), set(), []

    def keep_one(index: int) -> bool:
        while entitled[index]:
            worker, size, rank_nodes = entitled[index].popleft()
            if planned.take(size, rank_nodes):
                kept.add(worker)
                return True
        return False

    def add_one(index: int) -> bool:
        size = requests[index].size
        # Only as a last resort does it move a worker whose turn comes later, to join up free room.
        for room in (now, soon, planned):
            if (rank_nodes := room.find(size, requests[index].ranks)) and planned.take(
                size, rank_nodes
            ):
                soon.take(size, rank_nodes)
                if now.take(size, rank_nodes):
                    launches.append((index, rank_nodes))
                return True
        return False

    served = {index for index in order if keep_one(index) or add_one(index)}
    for index, request in enumerate(requests):  # The rest stay, and stay warm, while there is room.
        for worker, size, rank_nodes in request.placements[granted[index] :]:
            if planned.take(size, rank_nodes):
                kept.add(worker)
                served.add(index)
    return Allocation(frozenset(kept), tuple(launches), frozenset(served))
