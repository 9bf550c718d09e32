"""Rungs and brackets: the bookkeeping of successive halving that ASHA and Hyperband share."""

import bisect
from collections.abc import Callable
from typing import NamedTuple

from sortedcontainers import SortedList

from rungway.search.events import Opened, Promoted, Result, TrialEvent
from rungway.search.ranking.ordering import Ordering
from rungway.search.ranking.ranks import Entry
from rungway.wire import Rung


class Cutoff(NamedTuple):
    """A rung's cutoff: the best `kept` trials out of `of` continue, and the last has `value`."""

    step: int
    value: float
    kept: int
    of: int
    bracket: int | None = None


def planned_steps(bracket: list[Rung]) -> int:
    """Return the total number of steps that a planned bracket trains."""
    done = [0, *(rung["steps"] for rung in bracket)]
    return sum(
        r["trials"] * (r["steps"] - before) for r, before in zip(bracket, done, strict=False)
    )


class StepResults:
    """The ranked results at one step. Its length includes the trials that failed on the way."""

    def __init__(self, step: int, ordering: Ordering) -> None:
        self.step = step
        self.ranked = ordering.ranks()
        self.failures = 0  # failed or diverged trials, which rank last

    def __len__(self) -> int:
        return len(self.ranked) + self.failures

    def place(self, entry: Entry) -> int:
        """Return the entry's rank, from 1."""
        return self.ranked.index(entry) + 1

    def cut(self, kept: int) -> Cutoff:
        kept = min(kept, len(self.ranked))
        return Cutoff(self.step, self.ranked[kept - 1][0], kept, len(self))

    def describe(self, entry: Entry, kept: int) -> str:
        """Describe the entry's rank, such as "17th of 27 at step 3; the cut was 0.412"."""
        place = self.place(entry)
        ending = "th" if 11 <= place % 100 <= 13 else {1: "st", 2: "nd", 3: "rd"}.get(place % 10)
        where = f"{place}{ending or 'th'} of {len(self)} at step {self.step}"
        if place <= kept:
            return f"{where}, within the cut"
        return f"{where}; {self.ranked.explain(entry, kept)}"


class BracketRung(StepResults):
    """The results at one rung, with the trials that wait there or are on their way to it."""

    def __init__(self, step: int, ordering: Ordering) -> None:
        super().__init__(step, ordering)
        self.waiting: SortedList[Entry] = SortedList()
        self.expected = 0  # trials on their way here

    def candidate(self, kept: int) -> int | None:
        """Return the best waiting trial, if it is among the best `kept`."""
        if not (kept and self.waiting):
            return None
        best = self.ranked.first_of(self.waiting)
        return best[1] if self.place(best) <= kept else None


class Bracket:
    """The rungs of one run of successive halving.

    The last of `steps` is `max_steps`. It has no rung, as no trial is promoted from there.
    """

    def __init__(self, steps: list[int], eta: int, ordering: Ordering) -> None:
        self.steps = steps
        self.rungs = {step: BracketRung(step, ordering) for step in steps[:-1]}
        self.waiting: dict[int, tuple[BracketRung, Entry]] = {}
        self.underway: dict[int, int] = {}
        self._eta = eta
        self._ordering = ordering

    def next_stop(self, step: int) -> int:
        return self.steps[min(bisect.bisect_right(self.steps, step), len(self.steps) - 1)]

    def promotion(self, rung: BracketRung, kept: int) -> list[Promoted]:
        """Return the rung's next promotion as a list of one, or an empty list."""
        trial = rung.candidate(kept)
        return [] if trial is None else [Promoted(trial, self.next_stop(rung.step))]

    def standing(self, trial: int, kept: Callable[[BracketRung], int]) -> str | None:
        """Describe a waiting trial's rank. `kept` gives how many trials a rung promotes."""
        if trial not in self.waiting:
            return None
        rung, entry = self.waiting[trial]
        return rung.describe(entry, kept(rung))

    def cuts(self, kept: Callable[[BracketRung], int]) -> list[Cutoff]:
        """Return the cutoff of each rung that has a result."""
        return [rung.cut(kept(rung)) for rung in self.rungs.values() if rung.ranked]

    def plan(self, trials: int) -> list[Rung]:
        """Return how many of `trials` would train to each step."""
        return [
            Rung(trials=max(1, trials // self._eta**level), steps=steps)
            for level, steps in enumerate(self.steps)
        ]

    def observe(self, event: TrialEvent) -> None:
        if isinstance(event, Result):
            self._record(event, self.underway.pop(event.trial))
            return
        if event.trial in self.waiting:
            rung, entry = self.waiting.pop(event.trial)
            rung.waiting.remove(entry)
        if isinstance(event, Opened | Promoted):
            self.underway[event.trial] = event.stop_step
            if event.stop_step in self.rungs:
                self.rungs[event.stop_step].expected += 1

    def _record(self, result: Result, stop_step: int) -> None:
        rung = self.rungs.get(stop_step)
        if rung is not None:
            rung.expected -= 1
            rung.failures += not result.is_valid
        if not result.is_valid:
            return
        entry = (self._ordering.key(result.metrics), result.trial)
        if result.outcome == "completed":
            # A trial that ended early keeps its last value at every later step.
            for later in self.rungs.values():
                if later.step >= stop_step:
                    later.ranked.add(entry)
        elif rung is not None:
            rung.ranked.add(entry)
            rung.waiting.add(entry)
            self.waiting[result.trial] = (rung, entry)
