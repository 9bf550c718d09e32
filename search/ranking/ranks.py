"""Sort keys of results, and the interface of a ranked collection of them."""

from collections.abc import Collection, Iterator
from typing import Protocol

from sortedcontainers import SortedList


class Key(float):
    """As a number it is the first objective's score, or far above all those if infeasible."""

    __slots__ = ("breach", "point", "violation")
    point: tuple[float, ...]
    violation: float
    breach: str


Entry = tuple[float, int]  # a result's key and its trial; the earlier trial wins a tie


class Ranks(Protocol):
    """The results at one step, best first. A new one may change the order of the others."""

    def add(self, entry: Entry, /) -> None: ...
    def index(self, entry: Entry, /) -> int: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Entry]: ...
    def __getitem__(self, index: int, /) -> Entry: ...

    def midrank(self, entry: Entry) -> float:
        """How many are better, and half of those that are as good."""

    def first_of(self, entries: Collection[Entry]) -> Entry:
        """`entries` are in the order of their keys."""

    def explain(self, entry: Entry, kept: int) -> str:
        """Why it is not among the first `kept`."""


class SortedRanks(SortedList[Entry]):
    """Under one objective, a result's key alone fixes its place."""

    sign = 1

    def midrank(self, entry: Entry) -> float:
        return sum(self.bisect_left((entry[0], edge)) for edge in (-(2**53), 2**53)) / 2

    def first_of(self, entries: Collection[Entry]) -> Entry:
        return next(iter(entries))

    def explain(self, entry: Entry, kept: int) -> str:
        return breach_of(entry[0]) or f"the cut was {self.sign * self[kept - 1][0]:.4g}"


def breach_of(key: float) -> str:
    return key.breach if isinstance(key, Key) else ""
