"""The `gp` sampler: Bayesian optimisation with a Gaussian process and expected improvement."""

import heapq
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from rungway.search.blas import single_threaded
from rungway.search.samplers.history import RECALLED_STEP
from rungway.search.samplers.model_based import ModelBasedSampler
from rungway.search.samplers.unit_cube import Array, UnitCube
from rungway.search.seeds import derive_seed
from rungway.search.setup import Setup
from rungway.wire import Params

if TYPE_CHECKING:
    from rungway.search.samplers.gaussian_process import GaussianProcess

_INITIAL_TRIALS = 6
_MIN_RESULTS = 3

# These bound the cost of a proposal.
_BEST, _OTHERS, _RUNNING = 50, 50, 32
_FITTED = 50  # of those, for the kernel

_GLOBAL, _LOCAL = 500, 300  # candidates anywhere, and around the leaders
_LEADERS = 3
_REFINEMENTS, _REFINED, _PARENTS = 3, 150, 5  # rounds, their candidates, and how many they start at
_LOCAL_STEPS, _REFINING_STEPS = (0.02, 0.4), (0.005, 0.3)
_MOVED_SHARE = 0.5  # of a candidate's parameters
_REDRAWN_SHARE = 0.1  # of its choices


class GpSampler(ModelBasedSampler):
    """Starts with the centre and a Latin hypercube, and then fits a model for every trial."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._cube = UnitCube(setup.space)

    def propose(self, number: int) -> Iterator[Params]:
        history, cube = self._history, self._cube
        if not cube.dimensions:
            return
        if len(history.records) < _INITIAL_TRIALS:
            yield cube.decode(self._initial_design()[len(history.records)])
        elif history and history.reported >= _MIN_RESULTS:
            generator = np.random.default_rng(derive_seed(self.setup.seed, "model", number))
            yield from map(cube.decode, self._best_first(generator))

    def _initial_design(self) -> Array:
        generator = np.random.default_rng(derive_seed(self.setup.seed, "design"))
        strata = np.tile(np.arange(_INITIAL_TRIALS), (self._cube.dimensions, 1)).T
        design: Array = generator.permuted(strata, axis=0) + generator.random(strata.shape)
        design /= _INITIAL_TRIALS
        # People put their ranges around what they expect to work.
        design[0, self._cube.categories == 0] = 0.5
        return design

    def _units(self, trials: list[int]) -> Array:
        return self._cube.encode([self._history.records[trial].params for trial in trials])

    def _seen_trials(self, generator: np.random.Generator) -> list[int]:
        """Return the best trials and a sample of the latest others, best first."""
        history = self._history
        best = history.best(_BEST)
        rest = sorted(set(history.window(0, 20 * _OTHERS)) - set(best) - history.unreported)
        others = generator.choice(rest, min(len(rest), _OTHERS), replace=False).tolist()
        return best + sorted(others, key=history.quantile)

    def _targets(self, trials: list[int]) -> Array:
        """Return the values to model, or their ranks where the values do not compare.

        Ranks hide how flat the function is near its optimum, so they are the second choice.
        """
        history, goals = self._history, self.setup.ordering.goals
        steps = {history.records[trial].step for trial in trials}
        if len(steps) > 1 or RECALLED_STEP in steps or len(goals.names) > 1 or goals.constraints:
            return _standardised(np.array([history.score(trial) for trial in trials]))
        return _standardised(_warped(np.array([history.records[trial].key for trial in trials])))

    def _fit(self, trials: list[int], units: Array) -> "GaussianProcess":
        # SciPy is slow to import, and the first trials need no model.
        from rungway.search.samplers.gaussian_process import GaussianProcess, fit_kernel

        cube, targets = self._cube, self._targets(trials)
        points = cube.features(units)
        some = np.linspace(0, len(trials) - 1, min(len(trials), _FITTED)).astype(int)
        kernel = fit_kernel(points[some], targets[some], cube.feature_parameters)
        running = self._units(heapq.nlargest(_RUNNING, self._history.unreported))
        return GaussianProcess(kernel, points, targets, cube.features(running))

    @single_threaded()
    def _best_first(self, generator: np.random.Generator) -> Array:
        """Return candidates in order of expected improvement, after refining the best of them."""
        cube, trials = self._cube, self._seen_trials(generator)
        known = self._units(trials)
        model = self._fit(trials, known)

        def improvements(units: Array) -> Array:
            return model.expected_improvement(cube.features(cube.snap(units)))

        local = self._near(known[:_LEADERS], _LOCAL, _LOCAL_STEPS, generator)
        units = np.r_[generator.random((_GLOBAL, cube.dimensions)), local]
        scores = improvements(units)
        for _ in range(_REFINEMENTS):
            parents = units[np.argsort(-scores, kind="stable")[:_PARENTS]]
            refined = self._near(parents, _REFINED, _REFINING_STEPS, generator)
            units, scores = np.r_[units, refined], np.r_[scores, improvements(refined)]
        # In a discrete space, many candidates stand for one configuration.
        _, firsts = np.unique(-scores, return_index=True)
        ordered: Array = units[firsts]
        return ordered

    def _near(
        self, centres: Array, count: int, steps: tuple[float, float], generator: np.random.Generator
    ) -> Array:
        """Draw candidates at several distances from the centres."""
        starts = generator.choice(centres, count)
        shape = starts.shape
        shortest, longest = np.log(steps)
        sizes = np.exp(generator.uniform(shortest, longest, (count, 1)))
        moves = sizes * generator.normal(size=shape) * (generator.random(shape) < _MOVED_SHARE)
        is_redrawn = (self._cube.categories > 0) & (generator.random(shape) < _REDRAWN_SHARE)
        drawn = generator.random(shape)
        return np.where(is_redrawn | np.isnan(starts), drawn, np.clip(starts + moves, 0, 1))


def _warped(values: Array) -> Array:
    """Compress the values above the median, so that a few very bad ones do not hide the rest.

    A trial that failed or diverged gets the worst value that any other had.
    """
    gaps = np.minimum(values, values[np.isfinite(values)].max()) / 2 - values.min() / 2
    if not gaps.any():
        return np.isinf(values).astype(float)
    scale = np.median(gaps) or gaps[gaps > 0].min()
    warped: Array = np.log(gaps / 2 + scale / 2)
    return warped


def _standardised(values: Array) -> Array:
    standardised: Array = (values - values.mean()) / (values.std() or 1)
    return standardised
