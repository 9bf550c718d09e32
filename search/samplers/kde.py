"""The `kde` sampler of BOHB (Falkner et al.): the ratio of two kernel density estimates."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from rungway.search.samplers.model_based import ModelBasedSampler
from rungway.search.samplers.unit_cube import Array, UnitCube
from rungway.search.seeds import derive_seed
from rungway.search.setup import Setup
from rungway.wire import Params

_RANDOM_SHARE = 1 / 3
_GOOD_SHARE = 0.15
_CANDIDATES = 64
_BANDWIDTH_FACTOR = 3
_MIN_BANDWIDTH = 1e-3
_MAX_POINTS = 256  # in each density, which bounds the cost of a proposal


class _Density:
    """A kernel density estimate: Gaussian for numbers, and Aitchison-Aitken for categories."""

    def __init__(self, points: Array, categories: Array, generator: np.random.Generator) -> None:
        self._points = np.where(np.isnan(points), generator.random(points.shape), points)
        self._is_category = categories > 0
        self._counts = np.maximum(categories, 2)
        spread = self._points.std(0) * np.where(self._is_category, self._counts, 1)
        scotts = 1.06 * spread * len(points) ** (-1 / (4 + points.shape[1]))
        widest = np.where(self._is_category, 1 - 1 / self._counts, np.inf)
        self._bandwidths = np.clip(scotts, _MIN_BANDWIDTH, widest)

    def log_density(self, queries: Array) -> Array:
        logs = np.zeros((len(queries), len(self._points)))
        for column, bandwidth in enumerate(self._bandwidths):
            here, there = queries[:, column, None], self._points[:, column]
            if self._is_category[column]:
                count = self._counts[column]
                is_same = np.floor(here * count) == np.floor(there * count)
                logs += np.where(
                    is_same, math.log(1 - bandwidth), math.log(bandwidth / (count - 1))
                )
            else:
                logs -= ((here - there) / bandwidth) ** 2 / 2 + math.log(bandwidth)
        peak = logs.max(1)
        total: Array = peak + np.log(np.exp(logs - peak[:, None]).mean(1))
        return total

    def draw(self, generator: np.random.Generator) -> Array:
        """Sample candidates from the density, with wider bandwidths for exploration."""
        centres = generator.choice(self._points, _CANDIDATES)
        moved = (
            centres + generator.normal(size=centres.shape) * self._bandwidths * _BANDWIDTH_FACTOR
        )
        reflected = np.abs((moved + 1) % 2 - 1)
        is_kept = generator.random(centres.shape) >= self._bandwidths
        switched = np.where(is_kept, centres, generator.random(centres.shape))
        return np.where(self._is_category, switched, reflected)


class KdeSampler(ModelBasedSampler):
    """Prefers candidates that are likely among the good trials and unlikely among the bad.

    It uses only the highest step that has enough results.
    """

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._cube = UnitCube(setup.space)

    def propose(self, number: int) -> Iterator[Params]:
        generator = np.random.default_rng(derive_seed(self.setup.seed, "kde", number))
        min_points = self._cube.dimensions + 1
        steps = [
            step for step, peers in self._history.at_step.items() if len(peers) >= 2 * min_points
        ]
        if not steps or generator.random() < _RANDOM_SHARE:
            return
        ranked = self._history.at_step[max(steps)]
        split = max(min_points, int(_GOOD_SHARE * len(ranked)))
        leaders = itertools.islice(ranked, min(split, _MAX_POINTS))
        good = [trial for key, trial in leaders if key < math.inf]
        if not good:
            return
        stride = math.ceil((len(ranked) - split) / _MAX_POINTS)
        bad = [ranked[place][1] for place in range(split, len(ranked), stride)]
        # Running trials count as bad until they report, so that workers try different regions.
        bad += sorted(self._history.unreported)[-len(bad) :]
        good_density, bad_density = (self._density(trials, generator) for trials in (good, bad))
        candidates = good_density.draw(generator)
        log_ratios = bad_density.log_density(candidates) - good_density.log_density(candidates)
        for unit in candidates[np.argsort(log_ratios)]:
            yield self._cube.decode(unit)

    def _density(self, trials: list[int], generator: np.random.Generator) -> _Density:
        points = self._cube.encode([self._history.records[trial].params for trial in trials])
        return _Density(points, self._cube.categories, generator)
