"""Sort keys of results, and the interface of a ranked collection of them."""

from collections.abc import Collection, Iterator
from typing import Protocol

from sortedcontainers import SortedList


class ResultKey(float):
    """A sort key that also carries the score of every objective and any constraint violation.

    As a float it is the first objective's score. An infeasible result gets a value above those of
    all feasible ones.
    """

    __slots__ = ("breach", "point", "violation")
    point: tuple[float, ...]
    violation: float
    breach: str


Entry = tuple[float, int]  # a result's key and its trial; the earlier trial wins a tie


class Ranks(Protocol):
    """The results at one step, best first. Adding one may change the order of the others."""

    def add(self, entry: Entry, /) -> None: ...
    def index(self, entry: Entry, /) -> int: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Entry]: ...
    def __getitem__(self, index: int, /) -> Entry: ...

    def midrank(self, entry: Entry) -> float:
        """Return the number of better entries plus half of the tied ones, itself included."""

    def first_of(self, entries: Collection[Entry]) -> Entry:
        """Return the best of `entries`, which must be sorted by key.

        An entry that one call lacks must be in no later one, as with the trials that wait.
        """

    def explain(self, entry: Entry, kept: int) -> str:
        """Say why the entry is not among the best `kept`."""


class SortedRanks(SortedList[Entry]):
    """Ranks results under one objective, where the key alone gives the order."""

    sign = 1

    def midrank(self, entry: Entry) -> float:
        return sum(self.bisect_left((entry[0], edge)) for edge in (-(2**53), 2**53)) / 2

    def first_of(self, entries: Collection[Entry]) -> Entry:
        return next(iter(entries))

    def explain(self, entry: Entry, kept: int) -> str:
        return breach_of(entry[0]) or f"the cut was {self.sign * self[kept - 1][0]:.4g}"


def breach_of(key: float) -> str:
    """Describe the constraints that a key's result violates. It is empty if there are none."""
    return key.breach if isinstance(key, ResultKey) else ""
