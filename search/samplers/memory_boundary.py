"""Learns which configurations are too large for the GPU, so that new trials stay clear of them.

To a sampler such a trial is only a bad result. But samplers also seek out what is little tried,
and some of their trials are random, so on their own they keep going back.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression

from rungway.search.samplers.unit_cube import Array, UnitCube
from rungway.spec.configurations import Space
from rungway.wire import Params

_LATEST = 200  # of each kind, which bounds the cost of a fit
_TREES = 24
_PLANE_ACCURACY = 0.95
_RETREATS = (0.25, 0.5, 0.75)  # parts of the way to a configuration that fits


class MemoryBoundary:
    """A classifier of configurations, fitted to at least one that was too large."""

    def __init__(
        self,
        space: Space,
        fitting: Mapping[int, Params],
        too_large: Mapping[int, Params],
        seed: int,
    ) -> None:
        self._cube = cube = UnitCube(space)
        self._fitting, self._too_large = (
            cube.encode(list(itertools.islice(reversed(list(each.values())), _LATEST)))
            for each in (fitting, too_large)
        )
        self._risk = self._fit(seed) if fitting and cube.dimensions else None

    def _fit(self, seed: int) -> Callable[[Array], Array]:
        """Fit a plane, as memory mostly grows with a product of sizes, or trees if none will do."""
        points = self._cube.features(np.r_[self._fitting, self._too_large])
        labels = np.arange(len(points)) >= len(self._fitting)
        model = LogisticRegression(C=100, class_weight="balanced", solver="newton-cholesky")
        if model.fit(points, labels).score(points, labels) < _PLANE_ACCURACY:
            model = ExtraTreesClassifier(_TREES, max_features=None, random_state=seed)
            model.fit(points, labels)
        return lambda units: model.predict_proba(self._cube.features(units))[:, 1]

    def sift(self, candidates: Iterable[Params]) -> Iterator[Params]:
        """Yield the candidates that are likely to fit, and then smaller versions of the first."""
        if self._risk is None:
            yield from self._furthest_first(list(candidates))
            return
        refused = []
        for params in candidates:
            if self._risk(unit := self._cube.encode([params]))[0] < 0.5:
                yield params
            else:
                refused.append(unit)
        for unit in refused[:1]:
            nearest = self._fitting[self._distances(self._fitting, unit).argmin()]
            start, end = np.nan_to_num(unit[0], nan=0.5), np.nan_to_num(nearest, nan=0.5)
            for part in _RETREATS:
                params = self._cube.decode(start + part * (end - start))
                if self._risk(self._cube.encode([params]))[0] < 0.5:
                    yield params

    def _furthest_first(self, candidates: list[Params]) -> list[Params]:
        """Order candidates by their distance from the failures, as nothing has fitted yet."""
        distances = self._distances(self._cube.encode(candidates), self._too_large).min(1)
        return [candidates[at] for at in np.argsort(-distances, kind="stable")]

    def _distances(self, units: Array, others: Array) -> Array:
        differences = self._cube.features(units)[:, None] - self._cube.features(others)
        squares: Array = (differences**2).sum(2)
        return squares
