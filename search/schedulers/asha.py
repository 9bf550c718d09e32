"""ASHA: asynchronous successive halving (Li et al.), in its promotion and stopping variants."""

from collections.abc import Iterator

from rungway.search.events import Promoted, Result, Stopped, TrialEvent
from rungway.search.schedulers.base import Move, Outlook, Scheduler
from rungway.search.schedulers.rung_correlation import RungCorrelations
from rungway.search.schedulers.rungs import Bracket, BracketRung, Cutoff
from rungway.search.setup import Setup
from rungway.spec.methods import AshaSpec
from rungway.wire import EarlyRungs, Rung

_LOW_TRUST = 0.5
_EASED_ETA = 2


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
    promotes or stops each trial as its result arrives. If it `adapts`, more trials go on while
    the early rungs predict the next ones poorly.
    """

    def __init__(
        self,
        setup: Setup,
        options: AshaSpec,
        can_pause: bool,
        adapts: bool = False,
        steps: list[int] | None = None,
    ) -> None:
        """`steps` replaces the rungs that the options imply."""
        super().__init__(setup)
        self.pauses = can_pause if options.pause is None else options.pause
        self._options, self._adapts = options, adapts
        steps = steps or rung_steps(options.min_steps, setup.max_steps, options.eta)
        self._bracket = Bracket(steps, options.eta, setup.ordering)
        self._correlations = RungCorrelations(steps, setup.ordering)

    @property
    def _eta(self) -> int:
        """The number of trials at a rung for each one that goes on. The rungs themselves stay."""
        is_eased = self._adapts and self._correlations.trust < _LOW_TRUST
        return _EASED_ETA if is_eased else self._options.eta

    @property
    def early_rungs(self) -> EarlyRungs | None:
        """What has been measured about the early rungs, or None if nothing has."""
        measured, trust = self._correlations.measured, round(self._correlations.trust, 3)
        return EarlyRungs(correlations=measured, trust=trust, eta=self._eta) if measured else None

    def next_stop(self, trial: int, step: int) -> int:
        return self._bracket.next_stop(step)

    def observe(self, event: TrialEvent) -> None:
        self._bracket.observe(event)
        self._correlations.observe(event)

    def verdict(self, result: Result) -> Move | None:
        if self.pauses or result.trial not in self._bracket.waiting:
            return None
        rung, entry = self._bracket.waiting[result.trial]
        kept = self._kept_on_arrival(rung)
        if rung.place(entry) <= kept or result.trial < (self._options.startup_trials or 0):
            return Promoted(result.trial, self._bracket.next_stop(rung.step))
        return Stopped(result.trial, rung.describe(entry, kept))

    def moves(self, outlook: Outlook) -> Iterator[Move]:
        rungs = self._bracket.rungs.values()
        for rung in reversed(rungs):
            kept = self._kept(rung) if outlook == "hurried" else len(rung) // self._eta
            yield from self._bracket.promotion(rung, kept)
        if outlook != "open":
            # No more trials open. Finish the rungs from the bottom, each once it has all results.
            for rung in rungs:
                if rung.expected:
                    return
                yield from self._bracket.promotion(rung, self._kept(rung))

    def _kept(self, rung: BracketRung) -> int:
        """Return how many trials the rung promotes once no more will open: at least one."""
        return max(1, len(rung) // self._eta)

    def _kept_on_arrival(self, rung: BracketRung) -> int:
        """Return how many trials the rung keeps in the stopping variant.

        This rounds up, because a stop is final and the first arrivals have no others to beat.
        """
        return -(-len(rung) // self._eta)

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
