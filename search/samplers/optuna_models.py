"""The samplers that build a new Optuna study for each trial.

They are `tpe`, `nsga2`, and `gp` under several objectives.
"""

import heapq
import math
import random
from abc import abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from rungway.search.ranking.ranks import ResultKey
from rungway.search.samplers.model_based import ModelBasedSampler
from rungway.search.samplers.optuna_study import new_study, silence_optuna
from rungway.search.seeds import derive_generator, derive_seed
from rungway.spec.configurations import draw_value
from rungway.spec.space import ChoiceParameter, IntParameter, Parameter, coerce_value
from rungway.wire import Params

if TYPE_CHECKING:
    from optuna import Study, Trial
    from optuna.distributions import BaseDistribution
    from optuna.samplers import BaseSampler

_STARTUP_RESULTS = 10
_MIN_FRONT_RESULTS = 20


class _OptunaSampler(ModelBasedSampler):
    """Fits an Optuna sampler to the `best` and `latest` trials, and asks it for `candidates`.

    The values come from `History`, so the model never compares raw values of different steps.
    """

    best: int
    latest: int
    candidates: int

    @abstractmethod
    def _optuna_sampler(self, seed: int) -> "BaseSampler": ...

    def propose(self, number: int) -> Iterator[Params]:
        if not self._history or self._history.reported < _STARTUP_RESULTS:
            return
        silence_optuna()
        from optuna.trial import TrialState

        sampler = self._optuna_sampler(derive_seed(self.setup.seed, "model", number))
        study = self._study(sampler, derive_generator(self.setup.seed, "impute", number))
        for _ in range(self.candidates):
            asked = study.ask()
            yield self._decode(asked)
            study.tell(asked, state=TrialState.FAIL)  # It was forbidden, or already tried.

    def _study(self, sampler: "BaseSampler", generator: random.Random) -> "Study":
        from optuna.trial import TrialState, create_trial

        history, parameters = self._history, self.setup.space.parameters
        distributions = {n: _distribution(p) for n, p in parameters.items() if p.size != 1}
        outcomes = self._multi_objective_outcomes() or self._scalar_outcomes()
        study = new_study(sampler, len(next(iter(outcomes.values()))["values"]))
        # Optuna steers away from running trials, so that workers try different regions.
        running = history.unreported.intersection(history.window(0, self.latest))
        for trial in sorted({*outcomes, *running}):
            point = self._encode(history.records[trial].params, generator)
            study.add_trial(
                create_trial(
                    **outcomes.get(trial, {"state": TrialState.RUNNING}),
                    params=point,
                    distributions={name: distributions[name] for name in point},
                )
            )
        return study

    def _scalar_outcomes(self) -> dict[int, dict[str, Any]]:
        history = self._history
        reported = set(history.window(self.best, self.latest)) - history.unreported
        return {trial: {"values": [history.score(trial)]} for trial in reported}

    def _multi_objective_outcomes(self) -> dict[int, dict[str, Any]]:
        """Return each trial's objectives and constraint, or nothing if one score must do.

        A Pareto front needs raw values, so all come from one step: the highest with enough results.
        """
        goals, history = self.setup.ordering.goals, self._history
        if len(goals.objectives) == 1 or goals.tolerance:
            return {}
        steps = {step: len(peers) for step, peers in history.at_step.items() if step}
        step = max(steps, key=lambda s: (min(steps[s], _MIN_FRONT_RESULTS), s), default=0)
        entries = list(history.at_step[step])
        latest = heapq.nlargest(self.latest, entries[self.best :], key=lambda entry: entry[1])
        keys = {trial: key for key, trial in entries[: self.best] + latest}
        finite = {
            t: k for t, k in keys.items() if isinstance(k, ResultKey) and max(k.point) < math.inf
        }
        if len(finite) < _STARTUP_RESULTS / 2:
            return {}
        worst = list(map(max, zip(*(key.point for key in finite.values()), strict=True)))

        def outcome(key: ResultKey | None) -> dict[str, Any]:
            # Violations are mapped below 1, so that a failed trial, at 1, is the worst.
            excess = 1 - 1 / (1 + key.violation) if key is not None else 1
            bounds = {"constraints": {"bounds": excess or -0.1}} if goals.constraints else {}
            return {"values": worst if key is None else list(key.point), **bounds}

        return {trial: outcome(finite.get(trial)) for trial in keys}

    def _decode(self, asked: "Trial") -> Params:
        return self.setup.space.build(lambda name, parameter: _suggest(asked, name, parameter))

    def _encode(self, params: Params, generator: random.Random) -> Params:
        """Convert a configuration for Optuna. Values outside the space become random ones."""

        def coordinate(name: str, parameter: Parameter) -> Any:
            try:
                return coerce_value(parameter, params[name])
            except (KeyError, ValueError):
                return draw_value(parameter, generator)

        parameters = self.setup.space.parameters
        return {
            name: parameters[name].index_of(value) if _is_indexed(parameters[name]) else value
            for name, value in self.setup.space.build(coordinate).items()
            if parameters[name].size != 1
        }


class TpeSampler(_OptunaSampler):
    """Optuna's multivariate tree-structured Parzen estimator (TPE)."""

    works_ahead = True
    best, latest, candidates = 25, 175, 8

    def _optuna_sampler(self, seed: int) -> "BaseSampler":
        from optuna.samplers import TPESampler

        return TPESampler(seed=seed, n_startup_trials=0, multivariate=True, group=True)


class ParetoGpSampler(_OptunaSampler):
    """Optuna's Gaussian-process sampler, which can model several objectives."""

    best, latest, candidates = 30, 70, 1

    def _optuna_sampler(self, seed: int) -> "BaseSampler":
        from optuna.samplers import GPSampler

        return GPSampler(seed=seed, n_startup_trials=1, warn_independent_sampling=False)


class Nsga2Sampler(_OptunaSampler):
    """Steady-state NSGA-II: breeds each trial from the best so far, with no generations."""

    works_ahead = True
    best, latest, candidates = 20, 0, 16

    def _optuna_sampler(self, seed: int) -> "BaseSampler":
        from optuna.samplers import NSGAIISampler

        return NSGAIISampler(seed=seed, population_size=max(min(len(self._history), self.best), 2))

    def _study(self, sampler: "BaseSampler", generator: random.Random) -> "Study":
        from optuna.samplers import NSGAIISampler

        assert isinstance(sampler, NSGAIISampler)
        study = new_study(sampler)
        for trial in self._history.best(self.best):
            study.enqueue_trial(self._encode(self._history.records[trial].params, generator))
            parent = study.ask()
            self._decode(parent)
            sampler.get_trial_generation(study, study.get_trials(deepcopy=False)[-1])
            study.tell(parent, self._history.quantile(trial))
        return study


def _is_indexed(parameter: Parameter) -> bool:
    """Return whether Optuna sees the index of the parameter's value instead of the value."""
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
