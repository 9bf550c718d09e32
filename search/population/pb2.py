"""The PB2 explorer (Parker-Holder et al.): a time-varying Gaussian-process bandit."""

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

_MAX_INTERVALS = 96  # This bounds the cost of a fit, and old intervals count little anyway.
_MIN_INTERVALS = 3
_CANDIDATES = 512
_SCORE_WEIGHT = 0.25  # of the starting rank, relative to a parameter's whole range
_UCB_WEIGHT = 1.0  # standard deviations
# The kernel's hyperparameters are picked from these by marginal likelihood.
_LENGTH_SCALES = (0.15, 0.4, 1.0)
_FORGETTING = (0.02, 0.3)  # per interval
_NOISES = (0.03, 0.3)


class _Interval(NamedTuple):
    """One interval of a member's training: its first step, its key there, and its parameters."""

    step: int
    key: float
    params: Params


class _Points(NamedTuple):
    """Inputs of the Gaussian process, one for each row. Times are counted in intervals."""

    times: Array
    features: Array


def _kernel(one: _Points, other: _Points, length: float, forgetting: float) -> Array:
    """Return a squared-exponential covariance that decays with the time between two points."""
    gaps = one.features[:, None, :] - other.features[None, :, :]
    ages = np.abs(one.times[:, None] - other.times[None, :])
    covariance: Array = np.exp(-(gaps**2).sum(2) / (2 * length**2)) * (1 - forgetting) ** (ages / 2)
    return covariance


class Pb2Explorer(Explorer):
    """Picks the parameters with the highest upper confidence bound (UCB) on the gain per step.

    The model predicts an interval's gain from its time, its starting rank and its parameters.
    """

    def __init__(self, setup: Setup, options: Pb2Spec) -> None:
        super().__init__(setup, options.mutate)
        self._interval = options.interval
        self._cube = UnitCube(setup.space.part(self.mutate))
        self._params: dict[int, Params] = {}
        self._keys: dict[int, dict[int, float]] = defaultdict(dict)  # by step and trial
        self._steps: dict[int, int] = {}
        self._pending: dict[int, _Interval] = {}
        self._gains: deque[tuple[_Interval, float]] = deque(maxlen=_MAX_INTERVALS)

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

    def candidates(
        self, parent: int, step: int, params: Params, generator: random.Random
    ) -> Iterator[Params]:
        units = np.random.default_rng(generator.getrandbits(32)).random(
            (_CANDIDATES, self._cube.dimensions)
        )
        fixed = [name not in self.mutate for name in self._cube.names]
        units[:, fixed] = np.nan_to_num(self._cube.encode([params]))[0, fixed]
        if len(self._gains) >= _MIN_INTERVALS:
            start = _Interval(step, self._keys[step][parent], params)
            units = units[np.argsort(-self._upper_bounds(start, self._cube.snap(units)))]
        for unit in units:
            yield {n: value for n, value in self._cube.decode(unit).items() if n in self.mutate}

    def _upper_bounds(self, start: _Interval, units: Array) -> Array:
        """Fit the Gaussian process, and return the UCB of each candidate in `units`."""
        seen = [interval for interval, _ in self._gains]
        known = self._points([*seen, *self._pending.values()])
        count = len(seen)
        observed = _Points(known.times[:count], known.features[:count])
        own = self._points([start])
        features = np.c_[np.full(len(units), own.features[0, 0]), self._cube.features(units)]
        queries = _Points(np.full(len(units), own.times[0]), features)

        gains = self._standardised_gains()
        length, forgetting, noise = max(
            itertools.product(_LENGTH_SCALES, _FORGETTING, _NOISES),
            key=lambda s: _log_likelihood(_kernel(observed, observed, s[0], s[1]), s[2], gains),
        )
        covariance = _kernel(known, known, length, forgetting) + noise * np.eye(len(known.times))
        cross = _kernel(known, queries, length, forgetting)
        mean = cross[:count].T @ np.linalg.solve(covariance[:count, :count], gains)
        # Pending intervals have no gain yet, but they lower the variance where they are.
        variance = 1 - (cross * np.linalg.solve(covariance, cross)).sum(0)
        bounds: Array = mean + _UCB_WEIGHT * np.sqrt(np.maximum(variance, 0))
        return bounds

    def _points(self, intervals: list[_Interval]) -> _Points:
        scores = [_SCORE_WEIGHT * self._start_quantile(interval) for interval in intervals]
        features = self._cube.features(self._cube.encode([i.params for i in intervals]))
        times = np.array([interval.step / self._interval for interval in intervals])
        return _Points(times, np.c_[scores, features])

    def _start_quantile(self, interval: _Interval) -> float:
        """Return the share of members that were better at the interval's first step.

        The raw score improves with training, so it would mostly repeat the time.
        """
        peers = self._keys[interval.step].values()
        return sum(key < interval.key for key in peers) / len(peers)

    def _standardised_gains(self) -> Array:
        """Return each gain as a rank among those of its step, scaled to about unit variance.

        Raw gains shrink by orders of magnitude as training converges.
        """
        gains = np.array([gain for _, gain in self._gains])
        steps = np.array([interval.step for interval, _ in self._gains])
        are_peers = steps[:, None] == steps[None, :]
        wins = (gains[:, None] > gains[None, :]).astype(float) - (gains[:, None] < gains[None, :])
        standard: Array = math.sqrt(3) * (wins * are_peers).sum(1) / are_peers.sum(1)
        return np.where(np.isfinite(gains), standard, -math.sqrt(3))


def _log_likelihood(covariance: Array, noise: float, values: Array) -> float:
    """Return the log marginal likelihood of `values`, up to a constant."""
    factor = np.linalg.cholesky(covariance + noise * np.eye(len(values)))
    whitened = np.linalg.solve(factor, values)
    return float(-whitened @ whitened / 2 - np.log(np.diag(factor)).sum())
