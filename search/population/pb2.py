"""PB2's way to explore (Parker-Holder et al.): a time-varying Gaussian-process bandit."""

import itertools
import math
import random
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rungway.search.events import Opened, Promoted, Result, TrialEvent
from rungway.search.population.explorer import Explorer
from rungway.search.samplers.unit_cube import Array, UnitCube
from rungway.search.setup import Setup
from rungway.spec.methods import Pb2Spec
from rungway.wire import Params

_REMEMBERED = 96  # intervals; this bounds the cost of a choice, and old ones count little anyway
_FEWEST = 3
_CANDIDATES = 512
_SCORE_WEIGHT = 0.25  # against a parameter's whole range
_BOLDNESS = 1.0  # standard deviations
# The kernel's settings are picked from these by marginal likelihood.
_LENGTHS = (0.15, 0.4, 1.0)
_FORGETTING = (0.02, 0.3)  # per interval
_NOISES = (0.03, 0.3)


class _Interval(NamedTuple):
    """A member's stretch of training: where it began, and with which parameters."""

    step: int
    key: float
    params: Params


class _Points(NamedTuple):
    times: Array
    places: Array


def _kernel(one: _Points, other: _Points, length: float, forgetting: float) -> Array:
    gaps = one.places[:, None, :] - other.places[None, :, :]
    ages = np.abs(one.times[:, None] - other.times[None, :])
    covariance: Array = np.exp(-(gaps**2).sum(2) / (2 * length**2)) * (1 - forgetting) ** (ages / 2)
    return covariance


class Pb2Explorer(Explorer):
    """Models an interval's gain per step from its time, its first score and its parameters."""

    def __init__(self, setup: Setup, options: Pb2Spec) -> None:
        super().__init__(setup, options.mutate)
        self._interval = options.interval
        self._cube = UnitCube(setup.space.part(self.mutate))
        self._params: dict[int, Params] = {}
        self._keys: dict[int, dict[int, float]] = defaultdict(dict)  # by step and trial
        self._steps: dict[int, int] = {}
        self._pending: dict[int, _Interval] = {}
        self._gains: deque[tuple[_Interval, float]] = deque(maxlen=_REMEMBERED)

    def observe(self, event: TrialEvent) -> None:
        trial = event.trial
        if isinstance(event, Opened):
            self._params[trial] = event.params
            if event.parent is not None:
                key = self._keys[event.start_step][event.parent]
                self._pending[trial] = _Interval(event.start_step, key, event.params)
        elif isinstance(event, Promoted):
            step = self._steps[trial]
            self._pending[trial] = _Interval(step, self._keys[step][trial], self._params[trial])
        elif isinstance(event, Result):
            key = self.setup.ordering.key(event.metrics) if event.is_valid else math.inf
            self._steps[trial], self._keys[event.step][trial] = event.step, key
            if began := self._pending.pop(trial, None):
                self._gains.append((began, (began.key - key) / max(event.step - began.step, 1)))

    def changes(
        self, parent: int, step: int, params: Params, generator: random.Random
    ) -> Iterator[Params]:
        units = np.random.default_rng(generator.getrandbits(32)).random(
            (_CANDIDATES, self._cube.dimensions)
        )
        fixed = [name not in self.mutate for name in self._cube.names]
        units[:, fixed] = np.nan_to_num(self._cube.encode([params]))[0, fixed]
        if len(self._gains) >= _FEWEST:
            start = _Interval(step, self._keys[step][parent], params)
            units = units[np.argsort(-self._upper_bounds(start, self._cube.snap(units)))]
        for unit in units:
            yield {n: value for n, value in self._cube.decode(unit).items() if n in self.mutate}

    def _upper_bounds(self, start: _Interval, units: Array) -> Array:
        seen = [interval for interval, _ in self._gains]
        known = self._points([*seen, *self._pending.values()])
        count = len(seen)
        observed = _Points(known.times[:count], known.places[:count])
        own = self._points([start])
        places = np.c_[np.full(len(units), own.places[0, 0]), self._cube.features(units)]
        asked = _Points(np.full(len(units), own.times[0]), places)

        gains = self._standard_gains()
        length, forgetting, noise = max(
            itertools.product(_LENGTHS, _FORGETTING, _NOISES),
            key=lambda s: _likelihood(_kernel(observed, observed, s[0], s[1]), s[2], gains),
        )
        covariance = _kernel(known, known, length, forgetting) + noise * np.eye(len(known.times))
        between = _kernel(known, asked, length, forgetting)
        mean = between[:count].T @ np.linalg.solve(covariance[:count, :count], gains)
        # Pending intervals have no gain yet, but they lower the variance where they are.
        variance = 1 - (between * np.linalg.solve(covariance, between)).sum(0)
        bounds: Array = mean + _BOLDNESS * np.sqrt(np.maximum(variance, 0))
        return bounds

    def _points(self, intervals: list[_Interval]) -> _Points:
        scores = [_SCORE_WEIGHT * self._standing(interval) for interval in intervals]
        features = self._cube.features(self._cube.encode([i.params for i in intervals]))
        times = np.array([interval.step / self._interval for interval in intervals])
        return _Points(times, np.c_[scores, features])

    def _standing(self, interval: _Interval) -> float:
        """Its first score as a rank at that step; the score itself would only repeat the time."""
        peers = self._keys[interval.step].values()
        return sum(key < interval.key for key in peers) / len(peers)

    def _standard_gains(self) -> Array:
        """Ranks among the intervals of one step: gains shrink by orders as training converges."""
        gains = np.array([gain for _, gain in self._gains])
        steps = np.array([interval.step for interval, _ in self._gains])
        are_peers = steps[:, None] == steps[None, :]
        wins = (gains[:, None] > gains[None, :]).astype(float) - (gains[:, None] < gains[None, :])
        standard: Array = math.sqrt(3) * (wins * are_peers).sum(1) / are_peers.sum(1)
        return np.where(np.isfinite(gains), standard, -math.sqrt(3))


def _likelihood(covariance: Array, noise: float, values: Array) -> float:
    factor = np.linalg.cholesky(covariance + noise * np.eye(len(values)))
    whitened = np.linalg.solve(factor, values)
    return float(-whitened @ whitened / 2 - np.log(np.diag(factor)).sum())
