from rungway.search.schedulers.base import Scheduler
from rungway.wire import Rung


class Full(Scheduler):
    """Trains every trial to the end."""

    def __init__(self, max_steps: int) -> None:
        self._max_steps = max_steps

    def next_stop(self, step: int) -> int:
        return self._max_steps

    def plan(self, trials: int) -> list[list[Rung]]:
        return [[Rung(trials=trials, steps=self._max_steps)]]
