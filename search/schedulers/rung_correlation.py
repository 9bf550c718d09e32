"""Measures how well the ranks at each early rung predict the ranks at the next."""

import bisect
import itertools
import math
import statistics
from collections.abc import Sequence

from rungway.search.events import Event, Opened, Promoted, Result, Stopped
from rungway.search.ranking.ordering import Ordering
from rungway.wire import RungCorrelation

_EARLY_SHARE = 1 / 6  # of `max_steps`. Later, only close rivals remain, and their order is luck.
_FEWEST_TRIALS = 4
_MOST_TRIALS = 200  # of one rung. The estimate is settled by then.
# What is assumed before there is evidence, and how many trials that assumption is worth.
_PRIOR, _PRIOR_TRIALS = 0.8, 6
_NO_TRUST, _FULL_TRUST = 0.45, 0.6


class RungCorrelations:
    """Spearman's correlation of two successive rungs, among the trials that reached both."""

    def __init__(self, steps: Sequence[int], ordering: Ordering) -> None:
        """`steps` are those of the rungs, and end with `max_steps`."""
        self.measured: list[RungCorrelation] = []
        self.trust = 1.0
        """How far the least predictive early rung can be relied on, from 0 to 1."""
        self._ordering = ordering
        self._next_steps = {
            step: following
            for step, following in itertools.pairwise(steps)
            if step == steps[0] or step <= _EARLY_SHARE * steps[-1]
        }
        self._pairs: dict[int, list[tuple[float, float]]] = {step: [] for step in self._next_steps}
        self._by_step: dict[int, RungCorrelation] = {}
        self._stops: dict[int, int] = {}
        self._last: dict[int, tuple[int, float]] = {}

    def observe(self, event: Event) -> None:
        if isinstance(event, Opened | Promoted):
            self._stops[event.trial] = event.stop_step
        elif isinstance(event, Stopped):
            self._last.pop(event.trial, None)
        elif isinstance(event, Result):
            stop, before = self._stops.pop(event.trial), self._last.pop(event.trial, None)
            if event.outcome == "failed":  # A crash says nothing about the curve.
                return
            key = float(self._ordering.key(event.metrics)) if event.is_valid else math.inf
            if before and stop == self._next_steps[before[0]]:
                self._add(*before, key)
            if event.outcome == "reached" and self._wants(stop):
                self._last[event.trial] = stop, key

    def _wants(self, step: int) -> bool:
        return step in self._pairs and len(self._pairs[step]) < _MOST_TRIALS

    def _add(self, step: int, earlier: float, later: float) -> None:
        if not self._wants(step):
            return
        pairs = self._pairs[step]
        pairs.append((earlier, later))
        firsts, seconds = zip(*pairs, strict=True)
        if len(pairs) < _FEWEST_TRIALS or len(set(firsts)) == 1 or len(set(seconds)) == 1:
            return
        correlation = round(statistics.correlation(_ranks(firsts), _ranks(seconds)), 3)
        self._by_step[step] = RungCorrelation(
            step=step, next_step=self._next_steps[step], correlation=correlation, trials=len(pairs)
        )
        self.measured = [each for _, each in sorted(self._by_step.items())]
        lowest = min(map(_with_prior, self.measured))
        self.trust = min(max((lowest - _NO_TRUST) / (_FULL_TRUST - _NO_TRUST), 0), 1)


def _with_prior(rung: RungCorrelation) -> float:
    total = rung["correlation"] * rung["trials"] + _PRIOR * _PRIOR_TRIALS
    return total / (rung["trials"] + _PRIOR_TRIALS)


def _ranks(values: Sequence[float]) -> list[int]:
    """Return twice each value's rank. Equal values share the middle of theirs."""
    ordered = sorted(values)
    return [bisect.bisect_left(ordered, v) + bisect.bisect_right(ordered, v) for v in values]
