"""The default sampler: a forest of randomised trees over the ranks of all rungs.

A trial takes the best of a random number of candidates, so that some trials are greedy and some
roam. A candidate is good if the forest expects a high rank or is unsure, and if it lies far from
all that was tried. docs/guides/search.md says what each part is for.
"""

import math
from collections.abc import Iterator

import numpy as np

from rungway.search.events import Event, Opened, Recalled
from rungway.search.samplers.model_based import ModelBasedSampler
from rungway.search.samplers.unit_cube import Array, UnitCube
from rungway.search.seeds import derive_seed
from rungway.search.setup import Setup
from rungway.wire import Params

_RANDOM_TRIALS = 16
_FEWEST_RESULTS = 6
_RANDOM_SHARE = 0.1
_LONGEST_BATCH = 64  # trials between two fits

_TREES = 24
_BEST, _OTHERS = 80, 80  # the trials that a fit sees, which bounds its cost
_SPACED = 1000  # the latest trials that candidates keep their distance from

_SCATTERED, _NEARBY = 1500, 500  # candidates anywhere, and around the leaders
_LEADERS = 8
_NEARBY_SHARE = 0.2
_STRIDES = (0.1, 0.3)
_JUMP_SHARE = 0.25
_FIELD_SIZES = (16, 1000)  # how many candidates one trial takes the best of
_DISTANCE_WEIGHT = 2.5
_NEARBY_DISTANCE_WEIGHT = 1.5


class _Pool:
    """Candidates, scored by one fit. The scattered ones come first."""

    def __init__(self, cube: UnitCube, units: Array, losses: Array, tried: Array) -> None:
        self.units = units
        self._cube = cube
        self._features = cube.features(cube.snap(units))
        self._losses = losses
        self._distances = np.full(len(units), np.inf)
        self.avoid(tried)
        # Beyond this, far is far enough; or the corners would always win.
        self._reach = max(float(np.quantile(self._distances[:_SCATTERED], 0.9)), 1e-9)

    def avoid(self, tried: Array) -> None:
        here, there = self._features, self._cube.features(tried)
        squares = (here**2).sum(1)[:, None] + (there**2).sum(1) - 2 * here @ there.T
        self._distances = np.minimum(self._distances, np.sqrt(np.maximum(squares.min(1), 0)))

    def best_first(self, generator: np.random.Generator) -> Array:
        size = round(math.exp(generator.uniform(*np.log(_FIELD_SIZES))))
        is_nearby = generator.random() < _NEARBY_SHARE
        field = generator.choice(len(self.units) if is_nearby else _SCATTERED, size, replace=False)
        novelty = np.minimum(self._distances[field] / self._reach, 1)
        weight = _NEARBY_DISTANCE_WEIGHT if is_nearby else _DISTANCE_WEIGHT
        losses = np.where(self._distances[field] > 1e-6, self._losses[field], np.inf)
        return self.units[field[np.argsort(losses - weight * novelty, kind="stable")]]


class ForestSampler(ModelBasedSampler):
    """It takes in results a batch of trials at a time, and fits once for each batch."""

    works_ahead = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._cube = UnitCube(setup.space)
        self._batch: list[Event] = []
        self._batch_start = 0
        self._pool: _Pool | None = None
        self._unavoided: list[Params] = []

    def observe(self, event: Event) -> None:
        if isinstance(event, Recalled):
            super().observe(event)
            return
        self._batch.append(event)
        if isinstance(event, Opened):
            self._unavoided.append(event.params)
            length = min(max(self._batch_start // 10, 1), _LONGEST_BATCH)
            if event.trial + 1 >= self._batch_start + length:
                for held in self._batch:
                    super().observe(held)
                self._batch, self._batch_start = [], event.trial + 1
                self._pool, self._unavoided = None, []

    def propose(self, number: int) -> Iterator[Params]:
        history, seed = self._history, self.setup.seed
        generator = np.random.default_rng(derive_seed(seed, "pick", number))
        is_informed = history and history.reported >= _FEWEST_RESULTS
        if not (is_informed and self._cube.dimensions and len(history.records) >= _RANDOM_TRIALS):
            return
        if generator.random() < _RANDOM_SHARE:
            return
        if self._pool is None:
            self._pool = self._fit(derive_seed(seed, "fit", self._batch_start))
        for params in self._unavoided:  # One at a time, for the same rounding after a restart.
            self._pool.avoid(self._cube.encode([params]))
        self._unavoided = []
        yield from map(self._cube.decode, self._pool.best_first(generator))

    def _units(self, trials: list[int]) -> Array:
        return self._cube.encode([self._history.records[trial].params for trial in trials])

    def _fit(self, seed: int) -> _Pool:
        generator = np.random.default_rng(seed)
        history, cube = self._history, self._cube
        best, latest = history.best(_BEST), history.window(0, _SPACED)
        rest = sorted(set(latest) - set(best) - history.unreported)
        seen = best + generator.choice(rest, min(len(rest), _OTHERS), replace=False).tolist()
        scattered = generator.random((_SCATTERED, cube.dimensions))
        units = np.r_[scattered, _around(self._units(best[:_LEADERS]), generator)]
        # On a log scale, the best tenth is as spread out as all the rest.
        targets = np.log([history.quantile(trial) for trial in seen])
        losses = _optimistic_forecast(
            cube.features(self._units(seen)), targets, cube.features(cube.snap(units)), seed
        )
        if self.setup.space.rules:
            losses[[not self.setup.space.allows(cube.decode(unit)) for unit in units]] = np.inf
        return _Pool(cube, units, losses, self._units(sorted({*latest, *best})))


def _around(leaders: Array, generator: np.random.Generator) -> Array:
    """Steps of several lengths from the leaders. Now and then a parameter jumps anywhere."""
    centres = generator.choice(leaders, _NEARBY)
    shortest, longest = np.log(_STRIDES)
    strides = np.exp(generator.uniform(shortest, longest, (_NEARBY, 1)))
    moved = np.clip(centres + strides * generator.normal(size=centres.shape), 0, 1)
    jumps = np.isnan(centres) | (generator.random(centres.shape) < _JUMP_SHARE)
    return np.where(jumps, generator.random(centres.shape), moved)


def _optimistic_forecast(known: Array, targets: Array, asked: Array, seed: int) -> Array:
    """The trees' mean, less one standard deviation."""
    from sklearn.tree import ExtraTreeRegressor  # Slow to import; the first trials do without.

    # Single trees, as the ensemble's checks and dispatch would cost several times the fit.
    points, places = known.astype(np.float32), asked.astype(np.float32)
    shared = np.random.RandomState(seed)
    forecasts = np.array(
        [
            ExtraTreeRegressor(min_samples_leaf=2, random_state=shared)
            .fit(points, targets, check_input=False)
            .predict(places, check_input=False)
            for _ in range(_TREES)
        ]
    )
    losses: Array = forecasts.mean(0) - forecasts.std(0)
    return losses
