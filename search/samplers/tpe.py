"""Optuna's tree-structured Parzen estimator, fitted afresh for each proposal."""

import math
import warnings
from typing import TYPE_CHECKING, Any

from sortedcontainers import SortedList

from rungway.search.events import Event, Opened, Result
from rungway.search.ordering import Ordering
from rungway.search.samplers.base import Sampler
from rungway.search.samplers.random import RandomSampler
from rungway.search.seeds import derive_seed
from rungway.search.space import Space
from rungway.spec.space import ChoiceParameter, FloatParameter, IntParameter, Parameter
from rungway.wire import Params

if TYPE_CHECKING:
    from optuna.distributions import BaseDistribution

_STARTUP_RESULTS = 10
# The model sees only the best and the latest trials, which bounds the cost of a proposal.
_BEST = 25
_LATEST = 175

_Standing = tuple[float, float, int]


class TpeSampler(Sampler):
    """Trials are ranked as on the leaderboard, by step and then by value, and TPE is given ranks.

    So values of unequal budgets are never compared. Failed and diverged trials rank last, which
    teaches the model to avoid them; so do those with no result yet, which spreads the workers.
    """

    name = "tpe"
    learns = True

    def __init__(self, space: Space, seed: int, ordering: Ordering) -> None:
        self._space = space
        self._seed = seed
        self._ordering = ordering
        self._random = RandomSampler(space, seed)
        self._params: dict[int, Params] = {}
        self._standing: dict[int, _Standing] = {}
        self._valid: SortedList[_Standing] = SortedList()

    def observe(self, event: Event) -> None:
        if isinstance(event, Opened):
            self._params[event.trial] = event.params
        elif isinstance(event, Result):
            if earlier := self._standing.pop(event.trial, None):
                self._valid.remove(earlier)
            if event.is_valid:
                step = math.inf if event.outcome == "completed" else event.step
                standing = (-step, self._ordering.key(event.metrics), event.trial)
                self._standing[event.trial] = standing
                self._valid.add(standing)

    def propose(self, number: int) -> Params:
        if len(self._valid) < _STARTUP_RESULTS:
            return self._random.propose(number)
        import optuna  # Slow to import, and the first trials do without it.

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)
        sampler = optuna.samplers.TPESampler(
            seed=derive_seed(self._seed, "tpe", number),
            n_startup_trials=0,
            multivariate=True,
            group=True,
        )
        study = optuna.create_study(sampler=sampler)
        distributions = {
            name: _distribution(parameter)
            for name, parameter in self._space.parameters.items()
            if parameter.size != 1
        }
        for trial, rank in self._ranks(number).items():
            point = self._encode(self._params[trial])
            used = {name: distributions[name] for name in point}
            study.add_trial(optuna.trial.create_trial(params=point, distributions=used, value=rank))
        asked = study.ask()

        def choose(name: str, parameter: Parameter) -> Any:
            if parameter.size == 1:
                return parameter.at(0)
            if isinstance(parameter, ChoiceParameter):
                return parameter.at(asked.suggest_categorical(name, range(parameter.size)))
            if parameter.size is None:
                return asked.suggest_float(name, parameter.low, parameter.high, log=parameter.log)
            if isinstance(parameter, IntParameter) and parameter.log:
                return asked.suggest_int(name, parameter.low, parameter.high, log=True)
            return parameter.at(asked.suggest_int(name, 0, parameter.size - 1))

        return self._space.build(choose)

    def _ranks(self, number: int) -> dict[int, int]:
        best = {trial for _, _, trial in self._valid.islice(stop=_BEST)}
        return {
            trial: self._valid.index(self._standing[trial])
            if trial in self._standing
            else len(self._valid)
            for trial in sorted(best.union(range(max(0, number - _LATEST), number)))
        }

    def _encode(self, params: Params) -> Params:
        """Optuna's view of a trial, without the values that a changed space no longer has."""
        point = {}
        for name, parameter in self._space.parameters.items():
            if name in params and parameter.size != 1:
                coordinate = _coordinate(parameter, params[name])
                if coordinate is not None:
                    point[name] = coordinate
        return point


def _coordinate(parameter: Parameter, value: Any) -> float | None:
    if isinstance(parameter, FloatParameter) and parameter.size is None:
        inside = isinstance(value, float) and parameter.low <= value <= parameter.high
        return float(value) if inside else None
    index = parameter.index_of(value)
    if index is not None and isinstance(parameter, IntParameter) and parameter.log:
        return parameter.at(index)
    return index


def _distribution(parameter: Parameter) -> "BaseDistribution":
    from optuna import distributions

    if isinstance(parameter, ChoiceParameter):
        return distributions.CategoricalDistribution(range(parameter.size))
    if parameter.size is None:
        return distributions.FloatDistribution(parameter.low, parameter.high, log=parameter.log)
    if isinstance(parameter, IntParameter) and parameter.log:
        return distributions.IntDistribution(parameter.low, parameter.high, log=True)
    return distributions.IntDistribution(0, parameter.size - 1)
