"""ASHA: asynchronous successive halving (Li et al.), in its promotion and stopping variants."""

from collections.abc import Iterator

from rungway.search.events import Promoted, Result, Stopped, TrialEvent
from rungway.search.schedulers.base import Move, Outlook, Scheduler
from rungway.search.schedulers.rungs import Bracket, BracketRung, Cutoff
from rungway.search.setup import Setup
from rungway.spec.methods import AshaSpec
from rungway.wire import Rung


def rung_steps(min_steps: int, max_steps: int, eta: int) -> list[int]:
    """Return `min_steps` times each power of `eta`, ending with `max_steps`."""
    steps = []
    while min_steps < max_steps:
        steps.append(min_steps)
        min_steps *= eta
    return [*steps, max_steps]


class AshaScheduler(Scheduler):
    """Promotes the best one in `eta` of each rung, without waiting for the rung to fill.

    If it `pauses`, trials wait at each rung until `moves` promotes them. Otherwise `verdict`
    promotes or stops each trial as its result arrives.
    """

    def __init__(self, setup: Setup, options: AshaSpec, can_pause: bool) -> None:
        super().__init__(setup)
        self.pauses = can_pause if options.pause is None else options.pause
        self._options = options
        steps = rung_steps(options.min_steps, setup.max_steps, options.eta)
        self._bracket = Bracket(steps, options.eta, setup.ordering)

    def next_stop(self, trial: int, step: int) -> int:
        return self._bracket.next_stop(step)

    def observe(self, event: TrialEvent) -> None:
        self._bracket.observe(event)

    def verdict(self, result: Result) -> Move | None:
        if self.pauses or result.trial not in self._bracket.waiting:
            return None
        rung, entry = self._bracket.waiting[result.trial]
        kept = self._kept_on_arrival(rung)
        if rung.place(entry) <= kept:
            return Promoted(result.trial, self._bracket.next_stop(rung.step))
        return Stopped(result.trial, rung.describe(entry, kept))

    def moves(self, outlook: Outlook) -> Iterator[Move]:
        rungs = self._bracket.rungs.values()
        for rung in reversed(rungs):
            kept = self._kept(rung) if outlook == "hurried" else len(rung) // self._options.eta
            yield from self._bracket.promotion(rung, kept)
        if outlook != "open":
            # No more trials open. Finish the rungs from the bottom, each once it has all results.
            for rung in rungs:
                if rung.expected:
                    return
                yield from self._bracket.promotion(rung, self._kept(rung))

    def _kept(self, rung: BracketRung) -> int:
        """Return how many trials the rung promotes once no more will open: at least one."""
        return max(1, len(rung) // self._options.eta)

    def _kept_on_arrival(self, rung: BracketRung) -> int:
        """Return how many trials the rung keeps in the stopping variant.

        This rounds up, because a stop is final and the first arrivals have no others to beat.
        """
        return -(-len(rung) // self._options.eta)

    def cuts(self) -> list[Cutoff]:
        """Return the current cutoff of each rung that has a result."""
        return self._bracket.cuts(self._kept if self.pauses else self._kept_on_arrival)

    def standing(self, trial: int) -> str | None:
        return self._bracket.standing(trial, self._kept)

    def plan(self, trials: int) -> list[list[Rung]]:
        return [self._bracket.plan(trials)]

    @property
    def round_size(self) -> int:
        return int(self._options.eta ** len(self._bracket.rungs))
