"""Counts what is free on each node and on each of its GPUs, and finds room for workers."""

import copy
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

UNIT = 10_000  # Ray's own precision

RankNodes = tuple[str, ...]
"""The node of each rank of a worker."""
RankDevices = tuple[tuple[int, ...], ...]
"""The GPUs of each rank of a worker, as Ray numbers them on the rank's node."""
Device = tuple[str, int]
"""A node, and the number of one of its GPUs."""


class Size(NamedTuple):
    cpus: float
    gpus: float
    accelerator: str | None = None
    """The kind that a node has, or that a rank needs."""
    nodes: RankNodes = ()
    """The only nodes that a worker's ranks may have, which they take in turn."""
    has_cpu_actors: bool = False
    """Whether only rank 0 holds the GPUs."""

    def of_rank(self, rank: int) -> "Size":
        return Size(self.cpus, 0, nodes=self.nodes) if rank and self.has_cpu_actors else self

    @property
    def is_fraction(self) -> bool:
        return 0 < self.gpus < 1


class Holding(NamedTuple):
    """What one worker holds, and where. Without `devices`, any GPUs of its nodes will do."""

    size: Size
    nodes: RankNodes
    devices: RankDevices = ()

    @property
    def all_devices(self) -> list[Device]:
        pairs = zip(self.nodes, self.devices, strict=False)
        return [(node, device) for node, devices in pairs for device in devices]


class _Free(NamedTuple):
    cpus: int
    gpus: tuple[int, ...]
    accelerator: str | None

    def choose(
        self, size: Size, spreads: bool = False, avoided: Collection[int] = ()
    ) -> tuple[int, ...] | None:
        """Choose a rank's GPUs: the emptiest if it `spreads`, and else the fullest that will do."""
        cpus, gpus = round(size.cpus * UNIT), round(size.gpus * UNIT)
        if cpus > self.cpus or size.accelerator not in (None, self.accelerator):
            return None
        # A fraction must fit on one device: shares do not add up across devices.
        share, count = min(gpus, UNIT), -(-gpus // UNIT)
        roomy = [at for at, free in enumerate(self.gpus) if free >= share and at not in avoided]
        roomy.sort(key=self.gpus.__getitem__, reverse=spreads)
        return tuple(roomy[:count]) if len(roomy) >= count else None

    def less(self, size: Size, devices: Collection[int]) -> "_Free | None":
        cpus, share = self.cpus - round(size.cpus * UNIT), min(round(size.gpus * UNIT), UNIT)
        gpus = tuple(free - share * (at in devices) for at, free in enumerate(self.gpus))
        if min((cpus, *gpus)) < 0 or size.accelerator not in (None, self.accelerator):
            return None
        return _Free(cpus, gpus, self.accelerator)


class FreeResources:
    def __init__(self, nodes: Mapping[str, Size], held: Iterable[Holding] = ()) -> None:
        # Nodes without GPUs fill first, so that CPU trials do not strand a GPU.
        self._free = {
            id: _Free(round(size.cpus * UNIT), (UNIT,) * int(size.gpus), size.accelerator)
            for id, size in sorted(nodes.items(), key=lambda node: node[1].gpus)
        }
        for holding in held:
            self.take(*holding)

    def __and__(self, other: "FreeResources") -> "FreeResources":
        """Return the room that is free in both."""
        both = copy.copy(self)
        both._free = {
            id: own._replace(
                cpus=min(own.cpus, other._free[id].cpus),
                gpus=tuple(map(min, own.gpus, other._free[id].gpus)),
            )
            for id, own in self._free.items()
        }
        return both

    def is_unused(self, device: Device) -> bool:
        return self._free[device[0]].gpus[device[1]] == UNIT

    def find(
        self, size: Size, ranks: int, spreads: bool = False, avoided: Collection[Device] = ()
    ) -> Holding | None:
        """Find room for a worker: on one node if any will do, and else on the first that do.

        A fraction that `spreads` gets the emptiest GPUs instead, on one node if that is as good.
        The `avoided` GPUs are used only if there is no other room.
        """
        spreads &= size.is_fraction
        found: list[tuple[int, Holding]] = []
        alone = [] if size.nodes else [[id] for id in self._free]
        for ids in [*alone, *[list(self._free)] * (ranks > 1 or not alone)]:
            if filled := self._fill(ids, size, ranks, spreads, avoided):
                found.append(filled)
                if not spreads or filled[0] == ranks * UNIT:
                    break
        if found:
            return max(found, key=lambda each: each[0])[1]
        return self.find(size, ranks, spreads) if avoided else None

    def _fill(
        self, ids: list[str], size: Size, ranks: int, spreads: bool, avoided: Collection[Device]
    ) -> tuple[int, Holding] | None:
        """Put the ranks on these nodes. Also return the sum of what was free on each one's GPU."""
        left, room = {id: self._free[id] for id in ids}, 0
        placed: list[tuple[str, tuple[int, ...]]] = []
        while len(placed) < ranks:
            options, own = [], size.of_rank(len(placed))
            for id, free in list(left.items()):
                if size.nodes and id != size.nodes[len(placed) % len(size.nodes)]:
                    continue
                devices = free.choose(own, spreads, [at for node, at in avoided if node == id])
                if devices is None:
                    if own == size.of_rank(ranks - 1):  # No later rank would fit there either.
                        del left[id]
                    continue
                options.append((sum(free.gpus[at] for at in devices), id, devices))
                if not spreads:
                    break
            if not options:
                return None
            most, id, devices = max(options, key=lambda option: option[0])
            left[id], room = left[id].less(own, devices) or left[id], room + most
            placed.append((id, devices))
        return room, Holding(size, tuple(id for id, _ in placed), tuple(own for _, own in placed))

    def take(
        self, size: Size, nodes: RankNodes, devices: RankDevices = (), spreads: bool = False
    ) -> Holding | None:
        """Reserve room for all of a worker's ranks or for none, and return what it now holds."""
        changed: dict[str, _Free] = {}
        taken = []
        for rank, id in enumerate(nodes):
            if (free := changed.get(id) or self._free.get(id)) is None:
                return None
            own = devices[rank] if devices else free.choose(size.of_rank(rank), spreads)
            if own is None or (left := free.less(size.of_rank(rank), own)) is None:
                return None
            changed[id] = left
            taken.append(own)
        self._free |= changed
        return Holding(size, nodes, tuple(taken))
