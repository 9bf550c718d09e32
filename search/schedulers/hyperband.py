"""Hyperband (Li et al.): brackets of synchronous successive halving, which overlap in time.

BOHB is this scheduler with the sampler in `samplers/kde.py`.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from rungway.search.events import Opened, Promoted, Result, Stopped, TrialEvent
from rungway.search.schedulers.base import Move, Outlook, Scheduler
from rungway.search.schedulers.rungs import Bracket, BracketRung, Cutoff, planned_steps
from rungway.search.setup import Setup
from rungway.spec.methods import HyperbandSpec
from rungway.wire import Rung


class BracketShape(NamedTuple):
    """How many trials a bracket starts with, and the steps of its rungs."""

    trials: int
    steps: list[int]


def bracket_shapes(min_steps: int, max_steps: int, eta: int) -> list[BracketShape]:
    """Return Hyperband's brackets, the most aggressive first.

    This uses integers only, because the floating-point logarithm of 243 to base 3 is below 5.
    """
    top = 0
    while min_steps * eta ** (top + 1) <= max_steps:
        top += 1
    return [
        BracketShape(
            trials=-(-(top + 1) * eta**cuts // (cuts + 1)),
            steps=[max_steps // eta**level for level in range(cuts, -1, -1)],
        )
        for cuts in range(top, -1, -1)
    ]


class _SyncBracket(Bracket):
    """A bracket of fixed size, whose rungs wait for all their results before they promote."""

    def __init__(self, shape: BracketShape, eta: int, setup: Setup) -> None:
        super().__init__(shape.steps, eta, setup.ordering)
        self.size = shape.trials
        self.opened = 0
        self.spent = 0  # steps

    def kept(self, rung: BracketRung) -> int:
        """Return how many trials the rung promotes, in proportion to how many have opened."""
        return self.plan(self.opened)[self.steps.index(rung.step) + 1]["trials"]

    def steps_left(self, trials: int) -> int:
        """Return how many steps the bracket has yet to spend if it gets this many trials."""
        return max(0, planned_steps(self.plan(trials)) - self.spent)

    def moves(self, may_stop: bool) -> Iterator[Move]:
        """Yield the promotions and stops of each rung that has all its results."""
        for rung in self.rungs.values():
            if rung.expected:
                return
            if promotion := self.promotion(rung, self.kept(rung)):
                yield from promotion
            elif may_stop and rung.waiting:
                entry = rung.waiting[0]
                yield Stopped(entry[1], rung.describe(entry, self.kept(rung)))


class HyperbandScheduler(Scheduler):
    """Fills one bracket after another, and cycles through their shapes.

    A trial's number fixes its bracket, so the promotions are the same on any number of workers. A
    worker that finds every bracket waiting for results opens a trial in the next one.
    """

    pauses = True

    def __init__(self, setup: Setup, options: HyperbandSpec) -> None:
        super().__init__(setup)
        self._options = options
        shapes = bracket_shapes(options.min_steps, setup.max_steps, options.eta)
        self._shapes = shapes[: options.brackets]
        self._upcoming = itertools.cycle(self._shapes)
        self._filling = self._new_bracket(next(self._upcoming))
        self._filled: list[_SyncBracket] = []  # those with unfinished trials, oldest first
        self._bracket_of: dict[int, _SyncBracket] = {}
        self._has_winner = False

    def _new_bracket(self, shape: BracketShape) -> _SyncBracket:
        return _SyncBracket(shape, self._options.eta, self.setup)

    def next_stop(self, trial: int, step: int) -> int:
        return self._bracket_of.get(trial, self._filling).next_stop(step)

    def observe(self, event: TrialEvent) -> None:
        bracket = self._bracket_of.setdefault(event.trial, self._filling)
        if isinstance(event, Opened | Promoted):
            start = bracket.waiting[event.trial][0].step if event.trial in bracket.waiting else 0
            bracket.spent += event.stop_step - start
        bracket.observe(event)
        if isinstance(event, Opened):
            bracket.opened += 1
            if bracket.opened == bracket.size:
                self._filled.append(bracket)
                self._filling = self._new_bracket(next(self._upcoming))
        elif isinstance(event, Result):
            self._has_winner |= event.outcome == "completed"
        if not (bracket.waiting or bracket.underway) and bracket in self._filled:
            self._filled.remove(bracket)

    def moves(self, outlook: Outlook) -> Iterator[Move]:
        if outlook == "hurried":
            rungs = [(b, rung) for b in (*self._filled, self._filling) for rung in b.rungs.values()]
            for bracket, rung in sorted(rungs, key=lambda pair: -pair[1].step):
                yield from bracket.promotion(rung, bracket.kept(rung))
        for bracket in self._filled:
            # Until one trial is fully trained, keep the others in case the leader fails.
            yield from bracket.moves(may_stop=self._has_winner)
        if outlook != "open":
            # Stop none here: extending the search would fill this bracket and move its cutoffs.
            yield from self._filling.moves(may_stop=False)

    def cuts(self) -> list[Cutoff]:
        """Return the current cutoff of each rung that has a result, in every bracket."""
        return [
            cut._replace(bracket=number)
            for number, bracket in enumerate(dict.fromkeys(self._bracket_of.values()), start=1)
            for cut in bracket.cuts(bracket.kept)
        ]

    def standing(self, trial: int) -> str | None:
        bracket = self._bracket_of[trial]
        return bracket.standing(trial, bracket.kept)

    def plan(self, trials: int) -> list[list[Rung]]:
        brackets = []
        for shape in itertools.cycle(self._shapes):
            if trials <= 0:
                break
            brackets.append(self._new_bracket(shape).plan(min(trials, shape.trials)))
            trials -= shape.trials
        return brackets

    @property
    def reserve(self) -> int:
        """The steps that the open brackets need to finish, with one more trial.

        Without this reserve, idle workers would spend those steps on new brackets.
        """
        filling = self._filling.steps_left(self._filling.opened + 1)
        return filling + sum(bracket.steps_left(bracket.size) for bracket in self._filled)

    @property
    def round_size(self) -> int:
        return sum(shape.trials for shape in self._shapes)
