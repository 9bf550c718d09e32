"""Who gets the cluster: by priority, then in proportion to weight, around what is running."""

import functools
import heapq
from collections import Counter, deque
from collections.abc import Mapping
from typing import NamedTuple

from rungway.service.cluster.resources import FreeResources, Size, Spot


class ResourceRequest(NamedTuple):
    size: Size
    demand: int
    ranks: int = 1
    priority: int = 0
    weight: float = 1
    held: tuple[tuple[str, Spot], ...] = ()
    """Its workers and where they are, the busiest first."""
    sizes: tuple[Size, ...] = ()
    """Of those workers, if they differ. Then `size` and `ranks` are those of the next."""

    def size_of(self, position: int) -> Size:
        return self.sizes[position] if position < len(self.sizes) else self.size

    def ranks_of(self, position: int) -> int:
        return len(self.held[position][1]) if position < len(self.sizes) else self.ranks

    @property
    def berths(self) -> list[tuple[str, Size, Spot]]:
        return [(worker, self.size_of(at), spot) for at, (worker, spot) in enumerate(self.held)]


class Allocation(NamedTuple):
    kept: frozenset[str]
    """The other workers are to leave."""
    launches: tuple[tuple[int, Spot], ...]
    """Requests, by index, for which there is room now."""
    served: frozenset[int]
    """Requests that have a worker, or will once others have left."""


def _deal(requests: tuple[ResourceRequest, ...], nodes: Mapping[str, Size]) -> list[int]:
    """Whose turn it is, worker by worker, as if the cluster were empty.

    Next is always the request with the least of what it needs most, over its weight. One that no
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
        if (spot := room.find(size, ranks)) and room.take(size, spot):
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
    """Whether all the workers of one request could be so wide, at no cost to any other."""
    wider = (*requests[:index], requests[index]._replace(ranks=ranks), *requests[index + 1 :])
    before, after = (Counter(_deal(each, dict(sizes))) for each in (requests, wider))
    return after == before and after[index] == requests[index].demand


@functools.lru_cache(maxsize=1)
def plan(
    requests: tuple[ResourceRequest, ...],
    sizes: tuple[tuple[str, Size], ...],
    leaving: tuple[tuple[Size, Spot], ...] = (),
) -> Allocation:
    """Of equal claims, the earlier request's goes first. `leaving` workers still take up room."""
    nodes = dict(sizes)
    order = _deal(requests, nodes)
    granted = Counter(order)
    entitled = [deque(r.berths[: granted[index]]) for index, r in enumerate(requests)]
    now = FreeResources(nodes, [*leaving, *(berth[1:] for r in requests for berth in r.berths)])
    soon = FreeResources(nodes, [berth[1:] for own in entitled for berth in own])
    planned, kept, launches = FreeResources(nodes), set(), []

    def keep_one(index: int) -> bool:
        while entitled[index]:
            worker, size, spot = entitled[index].popleft()
            if planned.take(size, spot):
                kept.add(worker)
                return True
        return False

    def add_one(index: int) -> bool:
        size = requests[index].size
        # Only as a last resort does it move a worker whose turn comes later, to join up free room.
        for room in (now, soon, planned):
            if (spot := room.find(size, requests[index].ranks)) and planned.take(size, spot):
                soon.take(size, spot)
                if now.take(size, spot):
                    launches.append((index, spot))
                return True
        return False

    served = {index for index in order if keep_one(index) or add_one(index)}
    for index, request in enumerate(requests):  # The rest stay, and stay warm, while there is room.
        for worker, size, spot in request.berths[granted[index] :]:
            if planned.take(size, spot):
                kept.add(worker)
                served.add(index)
    return Allocation(frozenset(kept), tuple(launches), frozenset(served))
