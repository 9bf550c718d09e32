"""Shares the cluster by priority, then in proportion to weight, around what is running."""

import copy
import functools
import heapq
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from rungway.service.cluster.resources import (
    Device,
    FreeResources,
    Holding,
    RankDevices,
    RankNodes,
    Size,
)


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
    devices: tuple[RankDevices, ...]
    """The GPUs of each launch."""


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
        if (found := room.find(size, ranks)) and room.take(*found):
            order.append(index)
            own_gpus = size.gpus + (ranks - 1) * size.of_rank(1).gpus
            taken[index] += max(ranks * size.cpus / cpus, own_gpus / (gpus or 1))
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


class _Grant(NamedTuple):
    request: int
    position: int  # among that request's workers
    size: Size
    ranks: int


class _Draft(NamedTuple):
    allocation: Allocation
    fulfilled: tuple[bool, ...]  # for each grant, in the order of the grants
    moved: int  # how many workers have a grant, and yet must leave


@functools.lru_cache(maxsize=1)
def plan(
    requests: tuple[ResourceRequest, ...],
    sizes: tuple[tuple[str, Size], ...],
    leaving: tuple[Holding, ...] = (),
    devices: tuple[tuple[str, RankDevices], ...] = (),
    avoided: frozenset[Device] = frozenset(),
) -> Allocation:
    """Decide which workers stay and which start, and on which GPUs.

    Of equal requests, the earlier goes first. `leaving` workers still take up room, and `devices`
    has the GPUs of the others, with those that Ray has placed first. Fractions of a GPU are spread,
    unless that keeps a worker out or moves one. Then they are packed, and if need be they make way
    for larger workers.
    """
    nodes, known = dict(sizes), dict(devices)
    held = {
        worker: Holding(size, rank_nodes, known.get(worker, ()))
        for request in requests
        for worker, size, rank_nodes in request.placements
    }
    now = FreeResources(nodes, (Holding(*each) for each in leaving))
    # Ray may have given a worker the GPU that was planned for a later one, which then gets another.
    for worker in dict.fromkeys([*known, *sorted(held, key=lambda w: -held[w].size.gpus)]):
        if holding := held.get(worker):
            held[worker] = now.take(*holding) or now.take(holding.size, holding.nodes) or holding
    grants, counts = [], Counter[int]()
    for index in _grant_order(requests, nodes):
        request, at = requests[index], counts[index]
        grants.append(_Grant(index, at, request.size_of(at), request.ranks_of(at)))
        counts[index] += 1

    def draft(order: list[_Grant], spreads: bool) -> _Draft:
        planner = _Planner(requests, nodes, held, copy.deepcopy(now), counts)
        met = Counter(
            g.request for g in order if planner.keep(g) or planner.add(g, spreads, avoided)
        )
        moved = planner.entitled_count - len(planner.kept)
        fulfilled = tuple(grant.position < met[grant.request] for grant in grants)
        return _Draft(planner.finish(set(met)), fulfilled, moved)

    drafts = [first := draft(grants, spreads=True)]
    if (first.moved or not all(first.fulfilled)) and any(g.size.is_fraction for g in grants):
        largest_first = sorted(
            grants, key=lambda g: (-g.size.gpus, g.position >= len(requests[g.request].held))
        )
        drafts += [
            draft(order, spreads)
            for order, spreads in ((largest_first, True), (grants, False), (largest_first, False))
        ]
    return max(drafts, key=lambda each: (each.fulfilled, -each.moved)).allocation


class _Planner:
    """Fits grants, one at a time, around the workers that run."""

    def __init__(
        self,
        requests: tuple[ResourceRequest, ...],
        nodes: Mapping[str, Size],
        held: Mapping[str, Holding],
        now: FreeResources,
        granted: Mapping[int, int],
    ) -> None:
        self.kept: set[str] = set()
        self._requests, self._held, self._now = requests, held, now
        workers = [[worker for worker, _ in request.held] for request in requests]
        self._entitled = [own[: granted[index]] for index, own in enumerate(workers)]
        self._surplus = [own[granted[index] :] for index, own in enumerate(workers)]
        self.entitled_count = sum(map(len, self._entitled))
        self._soon = FreeResources(nodes, [held[w] for own in self._entitled for w in own])
        self._planned = FreeResources(nodes)
        self._launches: list[tuple[int, Holding]] = []

    def keep(self, grant: _Grant) -> bool:
        """Meet a grant with a running worker, if one is left whose room is not given away."""
        entitled = self._entitled[grant.request]
        for worker in list(entitled):
            if self._held[worker].size == grant.size:
                entitled.remove(worker)
                if self._planned.take(*self._held[worker]):
                    self.kept.add(worker)
                    return True
        return False

    def add(self, grant: _Grant, spreads: bool, avoided: frozenset[Device]) -> bool:
        """Meet a grant with a new worker, which starts once its room is free."""
        request, planned = self._requests[grant.request], self._planned
        # Only as a last resort does it move a worker whose turn comes later, to join up free room.
        for room in (self._now, self._soon, planned):
            if found := (room & planned).find(grant.size, grant.ranks, spreads, avoided):
                planned.take(*found)
                self._soon.take(*found)
                is_next = (grant.size, grant.ranks) == (request.size, request.ranks)
                if self._now.take(*found) and is_next:
                    self._launches.append((grant.request, found))
                return True
        return False

    def finish(self, served: set[int]) -> Allocation:
        """Let the workers without a grant stay, and stay warm, while there is room."""
        for index, workers in enumerate(self._surplus):
            for worker in workers:
                if self._planned.take(*self._held[worker]):
                    self.kept.add(worker)
                    served.add(index)
        return Allocation(
            frozenset(self.kept),
            tuple((index, found.nodes) for index, found in self._launches),
            frozenset(served),
            tuple(found.devices for _, found in self._launches),
        )


def worth_moving(
    held: Mapping[str, Holding], nodes: Mapping[str, Size], avoided: frozenset[Device]
) -> list[str]:
    """Return the workers that share a GPU, and would each have an unused one if started anew."""
    held, moved = dict(held), []
    for worker, holding in reversed(list(held.items())):
        if not (holding.size.is_fraction and set(holding.nodes) <= nodes.keys()):
            continue
        room = FreeResources(nodes, (each for other, each in held.items() if other != worker))
        if found := room.find(holding.size, len(holding.nodes), True, avoided):
            before, after = (
                sum(map(room.is_unused, set(each.all_devices))) for each in (holding, found)
            )
            if after > before:
                held[worker] = found
                moved.append(worker)
    return moved
