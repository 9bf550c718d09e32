"""Who gets the cluster: by priority, then in proportion to weight, around what is running."""

import functools
import heapq
from collections import Counter, deque
from collections.abc import Mapping
from typing import NamedTuple

from rungway.service.cluster.room import Room, Size, Spot


class Request(NamedTuple):
    size: Size
    demand: int
    ranks: int = 1
    priority: int = 0
    weight: float = 1
    held: tuple[tuple[str, Spot], ...] = ()
    """Its workers and where they are, the busiest first."""


class Plan(NamedTuple):
    kept: frozenset[str]
    """The other workers are to leave."""
    launches: tuple[tuple[int, Spot], ...]
    """Requests, by index, for which there is room now."""
    served: frozenset[int]
    """Requests that have a worker, or will once others have left."""


def _deal(requests: tuple[Request, ...], nodes: Mapping[str, Size]) -> list[int]:
    """Whose turn it is, worker by worker, as if the cluster were empty.

    Next is always the request with the least of what it needs most, over its weight. One that no
    longer fits drops out, and smaller ones fill the gaps.
    """
    room, order = Room(nodes), []
    cpus, gpus = (sum(size[kind] for size in nodes.values()) for kind in (0, 1))
    queue = [(-r.priority, 0.0, index, 0) for index, r in enumerate(requests) if r.demand]
    heapq.heapify(queue)
    while queue:
        urgency, _, index, count = heapq.heappop(queue)
        request = requests[index]
        if (spot := room.find(request.size, request.ranks)) and room.take(request.size, spot):
            order.append(index)
            each = request.ranks * max(request.size.cpus / cpus, request.size.gpus / (gpus or 1))
            if (count := count + 1) < request.demand:
                heapq.heappush(
                    queue, (urgency, round(count * each / request.weight, 12), index, count)
                )
    return order


@functools.lru_cache(maxsize=64)
def has_room_for(
    requests: tuple[Request, ...], sizes: tuple[tuple[str, Size], ...], index: int, ranks: int
) -> bool:
    """Whether all the workers of one request could be so wide, at no cost to any other."""
    wider = (*requests[:index], requests[index]._replace(ranks=ranks), *requests[index + 1 :])
    before, after = (Counter(_deal(each, dict(sizes))) for each in (requests, wider))
    return after == before and after[index] == requests[index].demand


@functools.lru_cache(maxsize=1)
def plan(
    requests: tuple[Request, ...],
    sizes: tuple[tuple[str, Size], ...],
    leaving: tuple[tuple[Size, Spot], ...] = (),
) -> Plan:
    """Of equal claims, the earlier request's goes first. `leaving` workers still take up room."""
    nodes = dict(sizes)
    order = _deal(requests, nodes)
    granted = Counter(order)
    entitled = [deque(r.held[: granted[index]]) for index, r in enumerate(requests)]
    now = Room(nodes, [*leaving, *((r.size, spot) for r in requests for _, spot in r.held)])
    soon = Room(
        nodes, [(r.size, s) for r, own in zip(requests, entitled, strict=True) for _, s in own]
    )
    planned, kept, launches = Room(nodes), set(), []

    def keep_one(index: int) -> bool:
        while entitled[index]:
            worker, spot = entitled[index].popleft()
            if planned.take(requests[index].size, spot):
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
        for worker, spot in request.held[granted[index] :]:
            if planned.take(request.size, spot):
                kept.add(worker)
                served.add(index)
    return Plan(frozenset(kept), tuple(launches), frozenset(served))
