"""Runs a collective algorithm with gloo's point-to-point messages."""

import functools
from typing import Any

import torch
from torch import Tensor

from rungway.trainers.parallel.collectives.algorithms import Round, rounds_of
from rungway.trainers.parallel.collectives.methods import Collective, Method


@functools.lru_cache(maxsize=1024)
def _own_rounds(
    collective: Collective, algorithm: str, ranks: int, rank: int, length: int, segment: int
) -> list[tuple[Round, Round]]:
    """Return the transfers that a rank receives and sends in each round."""
    rounds = (
        ([t for t in each if t.target == rank], [t for t in each if t.source == rank])
        for each in rounds_of(collective, algorithm, ranks, length, segment)
    )
    return [pair for pair in rounds if any(pair)]


def exchange(
    group: Any, tag: int, collective: Collective, method: Method, flat: Tensor, root: int = 0
) -> None:
    """Run a collective in place on a flat tensor."""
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
                # Two ranks must add a pair in the same order, or their NaNs could differ.
                sums.append((own, landing, own) if rank < source else (landing, own, own))
            works.append(group.recv([landing], (source + root) % ranks, tag))
        for _, target, span, _ in outgoing:
            works.append(group.send([flat[span.start : span.stop]], (target + root) % ranks, tag))
        for work in works:
            work.wait()
        for one, other, total in sums:
            torch.add(one, other, out=total)
