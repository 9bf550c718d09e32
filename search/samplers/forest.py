"""The `forest` sampler: extremely randomised trees, fitted to the ranks at all rungs.

A trial takes the best of a random number of candidates, so that some trials exploit and others
explore. A candidate scores well if the trees predict a good rank or disagree, and if it is far from
every tried configuration. docs/reference/methods.md says what each part is for.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from rungway.search.blas import single_threaded
from rungway.search.events import Event, Opened, Recalled, Suggested
from rungway.search.samplers.model_based import ModelBasedSampler
from rungway.search.samplers.unit_cube import Array, UnitCube
from rungway.search.schedulers.rung_correlation import RungCorrelations
from rungway.search.seeds import derive_seed
from rungway.search.setup import Setup
from rungway.wire import Params

_RANDOM_TRIALS = 16
_MIN_RESULTS = 6
_RANDOM_SHARE = 0.1
_MAX_BATCH = 64  # trials between two fits

_TREES = 24
_BEST, _OTHERS = 80, 80  # the trials that a fit sees, which bounds its cost
_LATEST = 1000  # the latest trials that candidates keep their distance from

_GLOBAL, _LOCAL = 1500, 500  # candidates anywhere, and around the leaders
_LEADERS = 8
_LOCAL_SHARE = 0.2
_STEP_SIZES = (0.1, 0.3)
_RESAMPLE_SHARE = 0.25
_TOURNAMENT_SIZES = (16, 1000)  # the range of how many candidates one trial chooses from
_DOUBTFUL_TOURNAMENT_SIZES = (8, 64)  # the same, if the early rungs predict nothing
_DISTANCE_WEIGHT = 2.5
_LOCAL_DISTANCE_WEIGHT = 1.5


class _Candidates:
    """The candidates that one fit scored; lower is better. The global ones come first."""

    def __init__(self, units: Array, features: Array, scores: Array, tried: Array) -> None:
        self.units = units
        self._features = features
        self._norms = (features**2).sum(1)[:, None]
        self._scores = scores
        self._distances = np.full(len(units), np.inf)
        self.avoid(tried)
        # Cap the reward for distance, or the corners of the space would always win.
        self._max_distance = max(float(np.quantile(self._distances[:_GLOBAL], 0.9)), 1e-9)

    def avoid(self, tried: Array) -> None:
        """Update each candidate's distance to the nearest of these tried features."""
        squares = self._norms + (tried**2).sum(1) - self._features @ (2 * tried).T
        self._distances = np.minimum(self._distances, np.sqrt(np.maximum(squares.min(1), 0)))

    def best_first(self, generator: np.random.Generator, trust: float) -> Array:
        """Draw a tournament of random size, and sort it by score and distance."""
        ends = trust * np.log(_TOURNAMENT_SIZES) + (1 - trust) * np.log(_DOUBTFUL_TOURNAMENT_SIZES)
        size = round(math.exp(generator.uniform(*ends)))
        is_local = generator.random() < _LOCAL_SHARE
        tournament = generator.choice(len(self.units) if is_local else _GLOBAL, size, replace=False)
        novelty = np.minimum(self._distances[tournament] / self._max_distance, 1)
        weight = _LOCAL_DISTANCE_WEIGHT if is_local else _DISTANCE_WEIGHT
        scores = np.where(self._distances[tournament] > 1e-6, self._scores[tournament], np.inf)
        return self.units[tournament[np.argsort(scores - weight * novelty, kind="stable")]]


class ForestSampler(ModelBasedSampler):
    """Adds results to its history a batch of trials at a time, and fits once for each batch."""

    works_ahead = True

    def __init__(self, setup: Setup, rungs: Sequence[int] = ()) -> None:
        """With the steps of ASHA's `rungs`, it is less greedy while the early ones mislead."""
        super().__init__(setup)
        self._correlations = RungCorrelations(rungs, setup.ordering)
        self._cube = UnitCube(setup.space)
        self._batch: list[Event] = []
        self._batch_start = 0
        self._candidates: _Candidates | None = None
        self._newly_opened: list[Params] = []
        self._numbers: dict[int, Array] = {}  # Most trials of one fit are also in the next.

    def observe(self, event: Event) -> None:
        if isinstance(event, Recalled):
            super().observe(event)
            return
        self._correlations.observe(event)
        self._batch.append(event)
        if isinstance(event, Opened):
            self._newly_opened.append(event.params)
            length = min(max(self._batch_start // 10, 1), _MAX_BATCH)
            if event.trial + 1 >= self._batch_start + length:
                for held in self._batch:
                    super().observe(held)
                    if isinstance(held, Opened | Suggested):
                        self._numbers.pop(held.trial, None)
                self._batch, self._batch_start = [], event.trial + 1
                self._candidates, self._newly_opened = None, []

    def propose(self, number: int) -> Iterator[Params]:
        history, seed = self._history, self.setup.seed
        generator = np.random.default_rng(derive_seed(seed, "pick", number))
        is_informed = history and history.reported >= _MIN_RESULTS
        if not (is_informed and self._cube.dimensions and len(history.records) >= _RANDOM_TRIALS):
            return
        if generator.random() < _RANDOM_SHARE:
            return
        yield from map(self._cube.decode, self._best_first(generator))

    @single_threaded()
    def _best_first(self, generator: np.random.Generator) -> Array:
        if self._candidates is None:
            self._candidates = self._fit(derive_seed(self.setup.seed, "fit", self._batch_start))
        for params in self._newly_opened:  # Singly, so that rounding is the same after a restart.
            self._candidates.avoid(self._cube.features(self._cube.encode([params])))
        self._newly_opened = []
        return self._candidates.best_first(generator, self._correlations.trust)

    def _units(self, trials: list[int]) -> Array:
        return self._cube.scale([self._numbers[trial] for trial in trials])

    def _fit(self, seed: int) -> _Candidates:
        generator = np.random.default_rng(seed)
        history, cube = self._history, self._cube
        best, latest = history.best(_BEST), history.window(0, _LATEST)
        self._numbers = {
            n: self._numbers[n] if n in self._numbers else cube.numbers(history.records[n].params)
            for n in sorted({*latest, *best})
        }
        rest = sorted(set(latest) - set(best) - history.unreported)
        seen = best + generator.choice(rest, min(len(rest), _OTHERS), replace=False).tolist()
        uniform = generator.random((_GLOBAL, cube.dimensions))
        units = np.r_[uniform, _local_candidates(self._units(best[:_LEADERS]), generator)]
        # On a log scale, the best tenth is as spread out as all the rest.
        targets = np.log([history.quantile(trial) for trial in seen])
        features = cube.features(cube.snap(units))
        scores = _lower_confidence_bounds(cube.features(self._units(seen)), targets, features, seed)
        if self.setup.space.rules:
            scores[[not self.setup.space.allows(cube.decode(unit)) for unit in units]] = np.inf
        return _Candidates(units, features, scores, cube.features(self._units(list(self._numbers))))


def _local_candidates(leaders: Array, generator: np.random.Generator) -> Array:
    """Draw candidates at several distances from the leaders, with some parameters resampled."""
    centres = generator.choice(leaders, _LOCAL)
    shortest, longest = np.log(_STEP_SIZES)
    step_sizes = np.exp(generator.uniform(shortest, longest, (_LOCAL, 1)))
    moved = np.clip(centres + step_sizes * generator.normal(size=centres.shape), 0, 1)
    resampled = np.isnan(centres) | (generator.random(centres.shape) < _RESAMPLE_SHARE)
    return np.where(resampled, generator.random(centres.shape), moved)


def _lower_confidence_bounds(known: Array, targets: Array, candidates: Array, seed: int) -> Array:
    """Fit the trees, and return their mean prediction minus one standard deviation."""
    from sklearn.tree import ExtraTreeRegressor  # Slow, and the first trials need no model.

    # Fit single trees: the ensemble's checks and dispatch would cost several times the fit.
    points, queries = known.astype(np.float32), candidates.astype(np.float32)
    shared = np.random.RandomState(seed)
    predictions = np.array(
        [
            ExtraTreeRegressor(min_samples_leaf=2, random_state=shared)
            .fit(points, targets, check_input=False)
            .predict(queries, check_input=False)
            for _ in range(_TREES)
        ]
    )
    scores: Array = predictions.mean(0) - predictions.std(0)
    return scores
