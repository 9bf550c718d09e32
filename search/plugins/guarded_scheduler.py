"""Isolates a scheduler plugin, so that an error in it fails only its own experiment."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from rungway.search.events import Opened, Promoted, Result, Stopped, TrialEvent
from rungway.search.plugins.loading import load_scheduler
from rungway.search.schedulers.base import Move, Outlook, Scheduler
from rungway.search.schedulers.full import FullScheduler
from rungway.search.setup import Setup
from rungway.wire import Rung

_Answer = TypeVar("_Answer")


class GuardedScheduler(Scheduler):
    """Wraps a scheduler plugin, and validates its answers before they can be stored.

    After an exception or an invalid answer, it sets `fault` and makes no more moves.
    """

    def __init__(self, name: str, setup: Setup) -> None:
        super().__init__(setup)
        self._name = name
        self._waiting: dict[int, int] = {}  # the step of each waiting trial
        self._plugin: Scheduler = FullScheduler(setup)
        try:
            self._plugin = load_scheduler(name, setup)
        except Exception as error:
            self._fail(error)
        self.pauses = self._plugin.pauses

    def _call(self, method: Callable[[Scheduler], _Answer]) -> _Answer:
        """Call the plugin. If that fails, record the fault and answer as `FullScheduler` does."""
        try:
            answer = method(self._plugin)
            if self._plugin.fault:
                raise RuntimeError(self._plugin.fault)
        except Exception as error:
            self._fail(error)
            return method(self._plugin)
        return answer

    def _fail(self, error: Exception) -> None:
        self.fault = f"the scheduler {self._name} failed: {error!r}"
        self._plugin = FullScheduler(self.setup)

    def _checked_stop(self, step: int, stop_step: int) -> int:
        if type(stop_step) is not int or not step < stop_step <= self.setup.max_steps:
            raise ValueError(f"a job from step {step} cannot stop at step {stop_step!r}")
        return stop_step

    def _checked_move(self, move: Move | None) -> Move | None:
        if move is None:
            return None
        if not isinstance(move, Promoted | Stopped) or move.trial not in self._waiting:
            raise ValueError(f"{move!r} does not promote or stop a waiting trial")
        if isinstance(move, Stopped):
            return Stopped(int(move.trial), str(move.reason))
        return Promoted(
            int(move.trial), self._checked_stop(self._waiting[move.trial], move.stop_step)
        )

    def observe(self, event: TrialEvent) -> None:
        if isinstance(event, Result) and event.outcome == "reached":
            self._waiting[event.trial] = event.step
        elif not isinstance(event, Opened):
            self._waiting.pop(event.trial, None)
        self._call(lambda plugin: plugin.observe(event))

    def next_stop(self, trial: int, step: int) -> int:
        return self._call(lambda plugin: self._checked_stop(step, plugin.next_stop(trial, step)))

    def verdict(self, result: Result) -> Move | None:
        return self._call(lambda plugin: self._checked_move(plugin.verdict(result)))

    def moves(self, outlook: Outlook) -> Iterator[Move]:
        moves = self._call(lambda plugin: iter(plugin.moves(outlook)))
        while move := self._call(
            lambda _: None if self.fault else self._checked_move(next(moves, None))
        ):
            yield move

    def standing(self, trial: int) -> str | None:
        return self._call(lambda plugin: (text := plugin.standing(trial)) and str(text))

    def plan(self, trials: int) -> list[list[Rung]]:
        return self._call(lambda plugin: plugin.plan(trials))
