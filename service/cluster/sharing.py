"""How many workers each experiment gets. Ray does the placing; this only counts what will fit."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

from rungway.protocol import Shape

_UNIT = 10_000  # Ray's own precision


class Request(NamedTuple):
    shape: Shape
    demand: int
    holding: int
    ranks: int = 1


class _Node:
    def __init__(self, size: Shape) -> None:
        self._cpus = round(size["cpus"] * _UNIT)
        self._gpus = [_UNIT] * int(size["gpus"])

    def take(self, shape: Shape) -> bool:
        cpus, gpus = round(shape["cpus"] * _UNIT), round(shape["gpus"] * _UNIT)
        # A fraction must fit on one device: shares do not add up across devices.
        share, count = min(gpus, _UNIT), -(-gpus // _UNIT)
        roomy = [index for index, free in enumerate(self._gpus) if free >= share]
        if cpus > self._cpus or len(roomy) < count:
            return False
        self._cpus -= cpus
        for index in sorted(roomy, key=self._gpus.__getitem__)[:count]:
            self._gpus[index] -= share
        return True


def _take_all(shape: Shape, ranks: int, free: list[_Node]) -> bool:
    """All of a gang's ranks, or none."""
    nodes = copy.deepcopy(free) if ranks > 1 else free
    if not all(any(node.take(shape) for node in nodes) for _ in range(ranks)):
        return False
    free[:] = nodes
    return True


def fits(shape: Shape, nodes: Sequence[Shape], ranks: int = 1) -> bool:
    return _take_all(shape, ranks, [_Node(node) for node in nodes])


def share(requests: Sequence[Request], nodes: Sequence[Shape]) -> list[int]:
    """Deal out workers in turns, oldest request first. Idle ones stay warm while there is room."""
    # Nodes without GPUs fill first, so that CPU trials do not strand a GPU.
    free = [_Node(node) for node in sorted(nodes, key=lambda node: node["gpus"])]
    granted = [0] * len(requests)
    for wishes in ([r.demand for r in requests], [r.holding for r in requests]):
        in_turn = list(range(len(requests)))
        while in_turn:
            in_turn = [
                index
                for index in in_turn
                if granted[index] < wishes[index]
                and _take_all(requests[index].shape, requests[index].ranks, free)
            ]
            for index in in_turn:
                granted[index] += 1
    return granted
