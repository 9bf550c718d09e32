"""Asynchronous successive halving (Li et al.), in its pausing and its stopping form."""

import bisect
from collections.abc import Iterator

from sortedcontainers import SortedList

from rungway.search.events import Event, Opened, Promoted, Result, Stopped
from rungway.search.ordering import Ordering
from rungway.search.schedulers.base import Scheduler
from rungway.wire import Rung

_Entry = tuple[float, int]  # a result's key and its trial; the earlier trial wins a tie


def rung_steps(min_steps: int, max_steps: int, eta: int) -> list[int]:
    steps = []
    while min_steps < max_steps:
        steps.append(min_steps)
        min_steps *= eta
    return [*steps, max_steps]


class _Rung:
    def __init__(self) -> None:
        self.ranked: SortedList[_Entry] = SortedList()
        self.waiting: SortedList[_Entry] = SortedList()
        self.casualties = 0  # trials that failed or diverged on the way count as worst

    def __len__(self) -> int:
        return len(self.ranked) + self.casualties


class Asha(Scheduler):
    def __init__(
        self, ordering: Ordering, min_steps: int, max_steps: int, eta: int, pauses: bool
    ) -> None:
        self.pauses = pauses
        self._ordering = ordering
        self._eta = eta
        self._steps = rung_steps(min_steps, max_steps, eta)
        self._rungs = {step: _Rung() for step in self._steps[:-1]}
        self._heading_for: dict[int, int] = {}
        self._waiting_at: dict[int, tuple[int, _Entry]] = {}

    def next_stop(self, step: int) -> int:
        return self._steps[min(bisect.bisect_right(self._steps, step), len(self._steps) - 1)]

    def plan(self, trials: int) -> list[list[Rung]]:
        return [
            [
                Rung(trials=max(1, trials // self._eta**level), steps=steps)
                for level, steps in enumerate(self._steps)
            ]
        ]

    def observe(self, event: Event) -> None:
        if isinstance(event, Result):
            self._record(event, self._heading_for.pop(event.trial))
            return
        if event.trial in self._waiting_at:
            step, entry = self._waiting_at.pop(event.trial)
            self._rungs[step].waiting.remove(entry)
        if isinstance(event, Opened | Promoted):
            self._heading_for[event.trial] = event.stop_step

    def _record(self, result: Result, stop_step: int) -> None:
        if not result.is_valid:
            if stop_step in self._rungs:
                self._rungs[stop_step].casualties += 1
            return
        entry = (self._ordering.key(result.metrics), result.trial)
        if result.outcome == "completed":
            # A trial that ended early keeps its last value at every later step.
            for step, rung in self._rungs.items():
                if step >= stop_step:
                    rung.ranked.add(entry)
        elif stop_step in self._rungs:
            self._rungs[stop_step].ranked.add(entry)
            self._rungs[stop_step].waiting.add(entry)
            self._waiting_at[result.trial] = (stop_step, entry)

    def verdict(self, result: Result) -> Promoted | Stopped | None:
        if self.pauses or result.trial not in self._waiting_at:
            return None
        step, entry = self._waiting_at[result.trial]
        rung = self._rungs[step]
        # Rounded up: a stop is for good, and the first arrivals have nobody to beat.
        kept = -(-len(rung) // self._eta)
        place = rung.ranked.index(entry) + 1
        if place <= kept:
            return Promoted(result.trial, self.next_stop(step))
        cut = self._ordering.describe(rung.ranked[kept - 1][0])
        return Stopped(
            result.trial, f"ranked {place} of {len(rung)} at step {step}; the cut was {cut}"
        )

    def promotions(self, finishing: bool) -> Iterator[Promoted]:
        for step, rung in reversed(self._rungs.items()):
            kept = max(len(rung) // self._eta, int(finishing))
            if rung.waiting and rung.ranked.index(rung.waiting[0]) < kept:
                yield Promoted(rung.waiting[0][1], self.next_stop(step))
