"""The `cmaes` sampler: Optuna's CMA-ES, advanced one generation at a time."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from rungway.search.events import Event, Opened, Result
from rungway.search.samplers.history import RECALLED_STEP
from rungway.search.samplers.model_based import ModelBasedSampler
from rungway.search.samplers.optuna_study import new_study, silence_optuna, unit_box
from rungway.search.samplers.unit_cube import UnitCube
from rungway.search.seeds import derive_seed
from rungway.search.setup import Setup
from rungway.wire import Params

if TYPE_CHECKING:
    from optuna import Study
    from optuna.trial import FrozenTrial

_CANDIDATES = 16
_MIN_RECALLED = 20  # A warm start fits a normal distribution to their best tenth.
# CMA-ES converges long before this, so it starts over. That also bounds the cost of a replay.
_RESTART_GENERATIONS = 100


class CmaesSampler(ModelBasedSampler):
    """Closes a generation once enough of its trials have reported, without waiting for stragglers.

    Optuna keeps the strategy's state in the attributes of its trials. Only that opaque state is
    carried from one study to the next, so a proposal costs the same however many came before.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._cube = UnitCube(setup.space)
        self._population_size = 4 + int(
            3 * math.log(max(self._cube.dimensions, 1))
        )  # the usual default
        self._members: set[int] = set()
        self._reported: list[int] = []
        self._generation = 0
        self._pending_generations: list[list[tuple[Params, float]]] = []
        self._state: dict[str, Any] | None = None

    def observe(self, event: Event) -> None:
        super().observe(event)
        if isinstance(event, Opened) and event.parent is None:
            self._members.add(event.trial)
        elif isinstance(event, Result) and event.trial in self._members:
            self._members.remove(event.trial)
            self._reported.append(event.trial)
            if len(self._reported) == self._population_size:
                self._pending_generations.append([self._scored(trial) for trial in self._reported])
                self._members, self._reported = set(), []
                self._generation += 1
                if self._generation % _RESTART_GENERATIONS == 0:
                    self._pending_generations, self._state = [], None

    def _scored(self, trial: int) -> tuple[Params, float]:
        return self._history.records[trial].params, self._history.quantile(trial)

    def propose(self, number: int) -> Iterator[Params]:
        if not self._cube.dimensions:
            return
        silence_optuna()
        box = unit_box(self._cube.names)
        blank: list[tuple[Params, float]] = [({}, 0.0)]
        if self._state is None:
            self._pending_generations.insert(0, blank)
        for generation in self._pending_generations:
            study = self._study(0, generation)
            study.ask(box)
            self._state = study.trials[-1].system_attrs
        self._pending_generations = []
        study = self._study(derive_seed(self.setup.seed, "cmaes", number), blank)
        for _ in range(_CANDIDATES):
            point = study.ask(box).params
            yield self._cube.decode([point[name] for name in self._cube.names])

    def _study(self, seed: int, scored: list[tuple[Params, float]]) -> "Study":
        from optuna.samplers import CmaEsSampler

        recalled = self._history.at_step[RECALLED_STEP]
        source = None
        if len(recalled) >= _MIN_RECALLED and self._generation < _RESTART_GENERATIONS:
            source = self._trials([self._scored(trial) for _, trial in recalled], None)
        study = new_study(
            CmaEsSampler(seed=seed, popsize=self._population_size, source_trials=source)
        )
        study.add_trials(self._trials(scored, self._state))
        return study

    def _trials(
        self, scored: list[tuple[Params, float]], state: dict[str, Any] | None
    ) -> "list[FrozenTrial]":
        from optuna.trial import create_trial

        units = np.nan_to_num(self._cube.encode([params for params, _ in scored]), nan=0.5)
        return [
            create_trial(
                params=dict(zip(self._cube.names, np.clip(unit, 0, 1).tolist(), strict=True)),
                distributions=unit_box(self._cube.names),
                value=value,
                system_attrs=state,
            )
            for unit, (_, value) in zip(units, scored, strict=True)
        ]
