"""Runs a route with gloo's messages from point to point."""

import functools
from typing import Any

import torch
from torch import Tensor

from rungway.trainers.parallel.collectives.methods import Collective, Method
from rungway.trainers.parallel.collectives.routes import Round, route


@functools.lru_cache(maxsize=1024)
def _own_rounds(
    collective: Collective, algorithm: str, ranks: int, rank: int, length: int, segment: int
) -> list[tuple[Round, Round]]:
    """For each round, what the rank receives and what it sends."""
    rounds = (
        ([t for t in each if t.target == rank], [t for t in each if t.source == rank])
        for each in route(collective, algorithm, ranks, length, segment)
    )
    return [pair for pair in rounds if any(pair)]


def exchange(
    group: Any, tag: int, collective: Collective, method: Method, flat: Tensor, root: int = 0
) -> None:
    ranks, segment = group.size(), method.segment // flat.element_size()
    rank = (group.rank() - root) % ranks
    for incoming, outgoing in _own_rounds(
        collective, method.algorithm, ranks, rank, len(flat), segment
    ):
        works, sums = [], []
        for source, _, span, adds in incoming:
            landing = own = flat[span.start : span.stop]
            if adds:
                landing = torch.empty_like(own)
                # Two ranks that add the same pair do so in one order, or their NaNs could differ.
                sums.append((own, landing, own) if rank < source else (landing, own, own))
            works.append(group.recv([landing], (source + root) % ranks, tag))
        for _, target, span, _ in outgoing:
            works.append(group.send([flat[span.start : span.stop]], (target + root) % ranks, tag))
        for work in works:
            work.wait()
        for one, other, total in sums:
            torch.add(one, other, out=total)
