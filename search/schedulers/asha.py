"""Asynchronous successive halving (Li et al.), in its pausing and its stopping form."""

from collections.abc import Iterator

from rungway.search.events import Promoted, Result, Stopped, TrialEvent
from rungway.search.schedulers.base import Move, Outlook, Scheduler
from rungway.search.schedulers.rungs import Cut, Ladder, LadderRung
from rungway.search.setup import Setup
from rungway.spec.methods import AshaSpec
from rungway.wire import Rung


def rung_steps(min_steps: int, max_steps: int, eta: int) -> list[int]:
    steps = []
    while min_steps < max_steps:
        steps.append(min_steps)
        min_steps *= eta
    return [*steps, max_steps]


class Asha(Scheduler):
    def __init__(self, setup: Setup, options: AshaSpec, can_pause: bool) -> None:
        super().__init__(setup)
        self.pauses = can_pause if options.pause is None else options.pause
        self._options = options
        steps = rung_steps(options.min_steps, setup.max_steps, options.eta)
        self._ladder = Ladder(steps, options.eta, setup.ordering)

    def next_stop(self, trial: int, step: int) -> int:
        return self._ladder.next_stop(step)

    def observe(self, event: TrialEvent) -> None:
        self._ladder.observe(event)

    def verdict(self, result: Result) -> Move | None:
        if self.pauses or result.trial not in self._ladder.waiting:
            return None
        rung, entry = self._ladder.waiting[result.trial]
        kept = self._kept_for_good(rung)
        if rung.place(entry) <= kept:
            return Promoted(result.trial, self._ladder.next_stop(rung.step))
        return Stopped(result.trial, rung.describe(entry, kept))

    def moves(self, outlook: Outlook) -> Iterator[Move]:
        rungs = self._ladder.rungs.values()
        for rung in reversed(rungs):
            kept = self._kept(rung) if outlook == "hurried" else len(rung) // self._options.eta
            yield from self._ladder.promotion(rung, kept)
        if outlook != "open":
            # No more trials come. Settle the rungs from the bottom, each once all are in.
            for rung in rungs:
                if rung.expected:
                    return
                yield from self._ladder.promotion(rung, self._kept(rung))

    def _kept(self, rung: LadderRung) -> int:
        """In the end, the best goes on however few it beat."""
        return max(1, len(rung) // self._options.eta)

    def _kept_for_good(self, rung: LadderRung) -> int:
        """Rounded up: a stop is final, and the first arrivals have nobody to beat."""
        return -(-len(rung) // self._options.eta)

    def cuts(self) -> list[Cut]:
        return self._ladder.cuts(self._kept if self.pauses else self._kept_for_good)

    def standing(self, trial: int) -> str | None:
        return self._ladder.standing(trial, self._kept)

    def plan(self, trials: int) -> list[list[Rung]]:
        return [self._ladder.plan(trials)]

    @property
    def round_size(self) -> int:
        return int(self._options.eta ** len(self._ladder.rungs))
