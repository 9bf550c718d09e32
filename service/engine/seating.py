"""How many of an experiment's trials one worker's pack may hold, and which."""

import math
from collections.abc import Collection, Iterable

from rungway.search.factory import sampler_learns
from rungway.spec.experiment import Spec
from rungway.spec.methods import PopulationSpec


class Seating:
    """It only steers where trials run, so a restart may forget all that it knows."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self._most = spec.most_packed
        self._spares_the_sampler = (
            spec.pack == "auto"
            and sampler_learns(spec)
            and not isinstance(spec.scheduler, PopulationSpec)
        )
        self._ceilings: dict[int, int] = {}
        self._homes: dict[int, str] = {}

    @property
    def allows_packs(self) -> bool:
        return self._most > 1

    def share(self, demand: int, workers: int, opened: int) -> int:
        """An equal part of the trials that could run now, so that no other worker goes without."""
        share = min(math.ceil(demand / workers), self._most)
        if self._spares_the_sampler:
            share = min(share, (self._spec.limits.trials or opened) // 4 // workers)
        return max(share, 1)

    def room(self, share: int, trials: Iterable[int]) -> int:
        """The most that a worker may hold, if these are among them."""
        return min([share, *(self._ceilings.get(trial, share) for trial in trials)])

    def suspect(self, trials: Collection[int]) -> None:
        """Their pack crashed. Each goes on in one of half the size, until the culprit is alone."""
        self._ceilings |= dict.fromkeys(trials, max(len(trials) // 2, 1))

    def clear(self, trial: int) -> None:
        self._ceilings.pop(trial, None)

    def park(self, trial: int, worker: str) -> None:
        """That worker may still have the trial's state in memory."""
        self._homes[trial] = worker

    def in_turn(self, queue: Iterable[int], worker: str, workers: Collection[str]) -> list[int]:
        """Those that are parked with another worker come last."""
        others = set(workers) - {worker}
        return sorted(queue, key=lambda trial: self._homes.get(trial) in others)
