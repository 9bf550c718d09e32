"""Optuna's tree-structured Parzen estimator and Gaussian process, fitted afresh for each trial."""

import random
from abc import abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rungway.search.events import Event
from rungway.search.samplers.base import Sampler
from rungway.search.samplers.history import History
from rungway.search.samplers.optuna_study import new_study, quieten_optuna
from rungway.search.seeds import derive_generator, derive_seed
from rungway.search.setup import Setup
from rungway.spec.configurations import draw_value
from rungway.spec.space import ChoiceParameter, IntParameter, Parameter, own_value
from rungway.wire import Params

if TYPE_CHECKING:
    from optuna import Trial
    from optuna.distributions import BaseDistribution
    from optuna.samplers import BaseSampler

_STARTUP_RESULTS = 10


class _OptunaModel(Sampler):
    """The model is given scores from `History`, so it never compares values of unequal budgets."""

    best: int
    latest: int
    candidates: int

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._history = History(setup.ordering)

    @abstractmethod
    def _optuna_sampler(self, seed: int) -> "BaseSampler": ...

    def observe(self, event: Event) -> None:
        self._history.observe(event)

    def propose(self, number: int) -> Iterator[Params]:
        history, space = self._history, self.setup.space
        if not history or history.reported < _STARTUP_RESULTS:
            return
        quieten_optuna()
        from optuna.trial import TrialState, create_trial

        study = new_study(self._optuna_sampler(derive_seed(self.setup.seed, "model", number)))
        distributions = {n: _distribution(p) for n, p in space.parameters.items() if p.size != 1}
        generator = derive_generator(self.setup.seed, "impute", number)
        for trial in history.window(self.best, self.latest):
            point = self._encode(history.records[trial].params, generator)
            # Optuna steers away from running trials, which spreads the workers.
            is_running = trial in history.unreported
            study.add_trial(
                create_trial(
                    state=TrialState.RUNNING if is_running else TrialState.COMPLETE,
                    value=None if is_running else history.score(trial),
                    params=point,
                    distributions={name: distributions[name] for name in point},
                )
            )
        for _ in range(self.candidates):
            asked = study.ask()
            yield self._decode(asked)
            study.tell(asked, state=TrialState.FAIL)  # It was forbidden, or has been tried.

    def _decode(self, asked: "Trial") -> Params:
        return self.setup.space.build(lambda name, parameter: _suggest(asked, name, parameter))

    def _encode(self, params: Params, generator: random.Random) -> Params:
        """Optuna's view of a trial. Values from another space are replaced by random ones."""

        def coordinate(name: str, parameter: Parameter) -> Any:
            try:
                return own_value(parameter, params[name])
            except (KeyError, ValueError):
                return draw_value(parameter, generator)

        parameters = self.setup.space.parameters
        return {
            name: parameters[name].index_of(value) if _is_indexed(parameters[name]) else value
            for name, value in self.setup.space.build(coordinate).items()
            if parameters[name].size != 1
        }


class TpeSampler(_OptunaModel):
    works_ahead = True
    best, latest, candidates = 25, 175, 8

    def _optuna_sampler(self, seed: int) -> "BaseSampler":
        from optuna.samplers import TPESampler

        return TPESampler(seed=seed, n_startup_trials=0, multivariate=True, group=True)


class GpSampler(_OptunaModel):
    best, latest, candidates = 30, 70, 1

    def _optuna_sampler(self, seed: int) -> "BaseSampler":
        from optuna.samplers import GPSampler

        return GPSampler(seed=seed, n_startup_trials=1, warn_independent_sampling=False)


def _is_indexed(parameter: Parameter) -> bool:
    return isinstance(parameter, ChoiceParameter) or not (parameter.size is None or parameter.log)


def _distribution(parameter: Parameter) -> "BaseDistribution":
    from optuna import distributions

    if isinstance(parameter, ChoiceParameter):
        return distributions.CategoricalDistribution(range(parameter.size))
    if parameter.size is None:
        return distributions.FloatDistribution(parameter.low, parameter.high, log=parameter.log)
    if isinstance(parameter, IntParameter) and parameter.log:
        return distributions.IntDistribution(parameter.low, parameter.high, log=True)
    return distributions.IntDistribution(0, parameter.size - 1)


def _suggest(asked: "Trial", name: str, parameter: Parameter) -> Any:
    if parameter.size == 1:
        return parameter.at(0)
    if isinstance(parameter, ChoiceParameter):
        return parameter.at(asked.suggest_categorical(name, range(parameter.size)))
    if parameter.size is None:
        return asked.suggest_float(name, parameter.low, parameter.high, log=parameter.log)
    if isinstance(parameter, IntParameter) and parameter.log:
        return asked.suggest_int(name, parameter.low, parameter.high, log=True)
    return parameter.at(asked.suggest_int(name, 0, parameter.size - 1))
