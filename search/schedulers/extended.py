"""The scheduler of a search whose `max_steps` was raised."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rungway.search.events import Opened, Result, TrialEvent
from rungway.search.schedulers.asha import AshaScheduler, rung_steps
from rungway.search.schedulers.base import Move, Outlook, Scheduler
from rungway.search.setup import Setup
from rungway.spec.methods import AshaSpec
from rungway.wire import Rung


class ExtendedScheduler(Scheduler):
    """Keeps the `first` scheduler up to the first length, and adds ASHA's rungs above it.

    So the cuts and brackets so far stand, and a plugin sees what it would have seen anyway.
    """

    pauses = True

    def __init__(self, setup: Setup, first: Scheduler, lengths: Sequence[int], eta: int) -> None:
        """`lengths` are the earlier values of `max_steps`. Each becomes a rung."""
        super().__init__(setup)
        self.first = first
        self._length = lengths[0]
        ends = zip(lengths, [*lengths[1:], setup.max_steps], strict=True)
        steps = sorted({step for start, end in ends for step in rung_steps(start, end, eta)})
        self.upper = AshaScheduler(setup, AshaSpec(eta=eta), can_pause=True, steps=steps)
        self._above: set[int] = set()  # the trials that the first scheduler is done with
        self._underway_below: set[int] = set()

    def next_stop(self, trial: int, step: int) -> int:
        return (self.first if step < self._length else self.upper).next_stop(trial, step)

    def observe(self, event: TrialEvent) -> None:
        if isinstance(event, Opened) and event.start_step >= self._length:
            self._above.add(event.trial)
        if event.trial in self._above:
            self.upper.observe(event)
            return
        if hasattr(event, "stop_step"):
            self._underway_below.add(event.trial)
        else:
            self._underway_below.discard(event.trial)
        if isinstance(event, Result) and self._leaves_the_first(event):
            self._above.add(event.trial)
            self.upper.observe(Opened(event.trial, {}, self._length))
            self.upper.observe(event)
            event = replace(event, outcome="completed")
        self.first.observe(event)
        self.fault = self.first.fault

    def _leaves_the_first(self, result: Result) -> bool:
        return result.outcome == "completed" or (result.is_valid and result.step >= self._length)

    def verdict(self, result: Result) -> Move | None:
        return None if result.trial in self._above else self.first.verdict(result)

    def moves(self, outlook: Outlook) -> Iterator[Move]:
        yield from self.upper.moves("hurried" if outlook == "hurried" else "open")
        yield from self.first.moves(outlook)
        self.fault = self.first.fault
        if outlook == "closed" and not self._underway_below:
            yield from self.upper.moves(outlook)

    def standing(self, trial: int) -> str | None:
        return (self.upper if trial in self._above else self.first).standing(trial)

    def plan(self, trials: int) -> list[list[Rung]]:
        return [
            bracket + self.upper.plan(bracket[-1]["trials"])[0][1:]
            for bracket in self.first.plan(trials)
        ]

    @property
    def reserve(self) -> int:
        return self.first.reserve + self.setup.max_steps - self._length

    @property
    def round_size(self) -> int:
        return self.first.round_size
