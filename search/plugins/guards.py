"""Users' own samplers and schedulers. A fault in one fails its experiment, and nothing else."""

from collections.abc import Callable, Iterator
from importlib.metadata import entry_points
from typing import TypeVar

from rungway.search.events import Opened, Promoted, Result, Stopped, TrialEvent
from rungway.search.samplers.base import Sampler
from rungway.search.schedulers.base import Move, Outlook, Scheduler
from rungway.search.schedulers.full import Full
from rungway.search.setup import Setup
from rungway.spec.methods import SAMPLER_PLUGINS, SCHEDULER_PLUGINS
from rungway.wire import Params, Rung

_Plugin = TypeVar("_Plugin", Sampler, Scheduler)
_Answer = TypeVar("_Answer")


def _load(group: str, name: str, kind: type[_Plugin], setup: Setup) -> _Plugin:
    for entry in entry_points(group=group, name=name):
        plugin = entry.load()(setup)
        if not isinstance(plugin, kind):
            raise TypeError(f"{entry.value} must be a subclass of rungway.plugins.{kind.__name__}")
        return plugin
    raise LookupError(f"no installed package has an entry point {name!r} in {group}")


class _BrokenSampler(Sampler):
    def __init__(self, setup: Setup, error: Exception) -> None:
        super().__init__(setup)
        self._error = error

    def propose(self, number: int) -> list[Params]:
        raise self._error


def load_sampler(name: str, setup: Setup) -> Sampler:
    try:
        return _load(SAMPLER_PLUGINS, name, Sampler, setup)  # type: ignore[type-abstract]
    except Exception as error:
        return _BrokenSampler(setup, error)


class GuardedScheduler(Scheduler):
    """Checks a plugin's answers before they can be stored. After a fault it decides nothing."""

    def __init__(self, name: str, setup: Setup) -> None:
        super().__init__(setup)
        self._name = name
        self._waiting: dict[int, int] = {}  # each trial's step
        self._plugin: Scheduler = Full(setup)
        try:
            self._plugin = _load(SCHEDULER_PLUGINS, name, Scheduler, setup)  # type: ignore[type-abstract]
        except Exception as error:
            self._give_up(error)
        self.pauses = self._plugin.pauses

    def _ask(self, question: Callable[[Scheduler], _Answer]) -> _Answer:
        try:
            answer = question(self._plugin)
            if self._plugin.fault:
                raise RuntimeError(self._plugin.fault)
        except Exception as error:
            self._give_up(error)
            return question(self._plugin)
        return answer

    def _give_up(self, error: Exception) -> None:
        self.fault = f"the scheduler {self._name} failed: {error!r}"
        self._plugin = Full(self.setup)

    def _checked_stop(self, step: int, stop_step: int) -> int:
        if type(stop_step) is not int or not step < stop_step <= self.setup.max_steps:
            raise ValueError(f"a job from step {step} cannot stop at step {stop_step!r}")
        return stop_step

    def _checked(self, move: Move | None) -> Move | None:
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
        self._ask(lambda plugin: plugin.observe(event))

    def next_stop(self, trial: int, step: int) -> int:
        return self._ask(lambda plugin: self._checked_stop(step, plugin.next_stop(trial, step)))

    def verdict(self, result: Result) -> Move | None:
        return self._ask(lambda plugin: self._checked(plugin.verdict(result)))

    def moves(self, outlook: Outlook) -> Iterator[Move]:
        moves = self._ask(lambda plugin: iter(plugin.moves(outlook)))
        while move := self._ask(lambda _: None if self.fault else self._checked(next(moves, None))):
            yield move

    def standing(self, trial: int) -> str | None:
        return self._ask(lambda plugin: (said := plugin.standing(trial)) and str(said))

    def plan(self, trials: int) -> list[list[Rung]]:
        return self._ask(lambda plugin: plugin.plan(trials))
