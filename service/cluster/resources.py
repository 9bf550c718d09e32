"""Counts what is free on each node, and what will fit. Ray does the placing."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

_UNIT = 10_000  # Ray's own precision

RankNodes = tuple[str, ...]
"""The node of each rank of a worker."""


class Size(NamedTuple):
    cpus: float
    gpus: float
    accelerator: str | None = None
    """The kind that a node has, or that a rank needs."""


class _Free(NamedTuple):
    cpus: int
    gpus: tuple[int, ...]
    accelerator: str | None

    def less(self, size: Size) -> "_Free | None":
        cpus, gpus = round(size.cpus * _UNIT), round(size.gpus * _UNIT)
        if cpus > self.cpus or size.accelerator not in (None, self.accelerator):
            return None
        # A fraction must fit on one device: shares do not add up across devices.
        share, count = min(gpus, _UNIT), -(-gpus // _UNIT)
        roomy = sorted(free for free in self.gpus if free >= share)
        if len(roomy) < count:
            return None
        tight = [free for free in self.gpus if free < share]
        left = (*tight, *(free - share for free in roomy[:count]), *roomy[count:])
        return _Free(self.cpus - cpus, left, self.accelerator)


class FreeResources:
    def __init__(
        self, nodes: Mapping[str, Size], held: Iterable[tuple[Size, RankNodes]] = ()
    ) -> None:
        # Nodes without GPUs fill first, so that CPU trials do not strand a GPU.
        self._free = {
            id: _Free(round(size.cpus * _UNIT), (_UNIT,) * int(size.gpus), size.accelerator)
            for id, size in sorted(nodes.items(), key=lambda node: node[1].gpus)
        }
        for size, rank_nodes in held:
            self.take(size, rank_nodes)

    def find(self, size: Size, ranks: int) -> RankNodes | None:
        """Find nodes for a worker: one node if any will do, and else the first that together do."""
        spread: list[str] = []
        for id, free in self._free.items():
            count, left = 0, free.less(size)
            while left and count < ranks:
                count, left = count + 1, left.less(size)
            if count == ranks:
                return (id,) * ranks
            spread += [id] * count
        return tuple(spread[:ranks]) if len(spread) >= ranks else None

    def take(self, size: Size, rank_nodes: RankNodes) -> bool:
        """Reserve room for all of a worker's ranks or for none, and return whether it fitted."""
        changed: dict[str, _Free] = {}
        for id in rank_nodes:
            free = changed.get(id) or self._free.get(id)
            if (left := free and free.less(size)) is None:
                return False
            changed[id] = left
        self._free |= changed
        return True
