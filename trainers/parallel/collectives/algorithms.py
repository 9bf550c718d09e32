"""The classic collective algorithms, each as rounds of transfers between ranks.

The same rounds are both run and used to predict the time. Every element is summed by one rank and
then copied, or by two ranks that add the same pair, so all ranks end with the same bits.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rungway.trainers.parallel.boxes import shares
from rungway.trainers.parallel.collectives.methods import Collective


class Transfer(NamedTuple):
    """A range of elements that one rank sends, and another copies or adds to its own."""

    source: int
    target: int
    span: range
    adds: bool = False


Round = list[Transfer]
"""Concurrent transfers. Each carries what its source held when the round began."""

_PARENTS: dict[str, Callable[[int], int]] = {
    "linear": lambda rank: 0,
    "binomial": lambda rank: rank & (rank - 1),
    "binary": lambda rank: (rank - 1) // 2,
    "chain": lambda rank: rank - 1,
}


def rounds_of(
    collective: Collective, algorithm: str, ranks: int, length: int, segment: int
) -> list[Round]:
    """Return an algorithm's rounds.

    `length` and `segment` count elements. A broadcast starts at rank 0.
    """
    sums, whole, segment = collective == "all_reduce", range(length), segment or length or 1
    if algorithm in _PARENTS:
        rounds = _down_a_tree(_PARENTS[algorithm], ranks, _cut(whole, segment))
        rounds = [*_as_reduction(rounds), *rounds] if sums else rounds
    elif algorithm == "ring":
        rounds = [r for part in _cut(whole, segment * ranks) for r in _ring(ranks, part, sums)]
    else:
        core = {"doubling": _doubling, "rabenseifner": _rabenseifner}[algorithm]
        rounds = _on_a_power_of_two(core, ranks, whole)
    kept = ([transfer for transfer in each if transfer.span] for each in rounds)
    return [each for each in kept if each]


def _cut(span: range, size: int) -> list[range]:
    return [span[start : start + size] for start in range(0, len(span), size)]


def _deal(span: range, count: int) -> list[range]:
    return [span[part.start : part.stop] for part in shares(len(span), count)]


def _down_a_tree(parent: Callable[[int], int], ranks: int, segments: list[range]) -> list[Round]:
    """Broadcast down a tree, in which a rank forwards one segment while it receives the next."""
    depths, rounds = [0], defaultdict(list)
    for rank in range(1, ranks):
        depths.append(depths[parent(rank)] + 1)
    for rank in reversed(range(1, ranks)):  # A binomial tree's largest branch goes first.
        for turn, span in enumerate(segments, start=depths[rank]):
            rounds[turn].append(Transfer(parent(rank), rank, span))
    return [rounds[turn] for turn in sorted(rounds)]


def _as_reduction(rounds: list[Round]) -> Iterator[Round]:
    """Turn a broadcast or an all-gather into the matching reduction, by reversing it."""
    for each in reversed(rounds):
        yield [Transfer(t.target, t.source, t.span, adds=True) for t in reversed(each)]


def _ring(ranks: int, span: range, sums: bool) -> list[Round]:
    parts = _deal(span, ranks)
    around = [
        [Transfer(rank, (rank + 1) % ranks, parts[(rank - turn) % ranks]) for rank in range(ranks)]
        for turn in range(ranks - 1)
    ]
    if sums:
        return [*_as_reduction(around), *around]
    scatter = [Transfer(0, rank, parts[rank]) for rank in range(1, ranks)]
    return [scatter, *([transfer for transfer in each if transfer.target] for each in around)]


def _on_a_power_of_two(
    core: Callable[[int, range], list[Round]], ranks: int, span: range
) -> list[Round]:
    """Run `core` on the largest power of two of the ranks.

    The remaining ranks send their values in first, and receive the result last.
    """
    count = 1 << (ranks.bit_length() - 1)
    result = [[Transfer(rank - count, rank, span) for rank in range(count, ranks)]]
    return [*_as_reduction(result), *core(count, span), *result]


def _distances(ranks: int) -> list[int]:
    return [1 << bit for bit in range(ranks.bit_length() - 1)]


def _doubling(ranks: int, span: range) -> list[Round]:
    return [
        [Transfer(rank, rank ^ distance, span, adds=True) for rank in range(ranks)]
        for distance in _distances(ranks)
    ]


def _rabenseifner(ranks: int, span: range) -> list[Round]:
    edges = [part.start for part in shares(len(span), ranks)] + [len(span)]
    gather: list[Round] = [[] for _ in _distances(ranks)]
    for (turn, distance), rank in itertools.product(enumerate(_distances(ranks)), range(ranks)):
        first = rank - rank % distance
        held = span[edges[first] : edges[first + distance]]
        gather[turn].append(Transfer(rank, rank ^ distance, held))
    return [*_as_reduction(gather), *gather]
