"""Elo ratings, fitted to all games at once under the Bradley-Terry model.

A draw is half a win. The prior is that of Coulom's Whole-History Rating: a snapshot is about as
strong as the one that it was trained from. So a snapshot that has played no games has a rating too.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rungway.search.blas import single_threaded
from rungway.search.population.league.match_history import SnapshotRecord
from rungway.search.search import TrialStep

_ELO = 400 / math.log(10)  # rating points per unit of log odds
_INITIAL_STD, _DRIFT_STD = 400 / _ELO, 200 / _ELO
_Vector = NDArray[np.float64]


class Rating(NamedTuple):
    """A snapshot's Elo rating."""

    value: float
    error: float
    """The standard error of its difference from the league's mean, as only differences count."""


class _Posterior:
    """The posterior over all ratings, which are in units of log odds."""

    def __init__(self, snapshots: Mapping[TrialStep, SnapshotRecord]) -> None:
        index = {snapshot_id: at for at, snapshot_id in enumerate(snapshots)}
        cells = (
            cell
            for snapshot_id, snapshot in snapshots.items()
            for other, score in snapshot.scores.items()
            for cell in (index[snapshot_id], index[other], score.points, score.games)
        )
        # Unlike a conversion of a whole list, this lets other threads run meanwhile.
        table = np.fromiter(cells, float).reshape(-1, 4).T
        self._own, self._other = table[:2].astype(int)
        self._points, self._games = table[2:]
        self._prior = np.zeros((len(index), len(index)))
        for at, snapshot in enumerate(snapshots.values()):
            if snapshot.parent is None:
                self._prior[at, at] += _INITIAL_STD**-2
            else:
                _couple(self._prior, at, index[snapshot.parent], _DRIFT_STD**-2)

    def loss(self, ratings: _Vector) -> float:
        """Return the negative log posterior, up to a constant."""
        lead = ratings[self._own] - ratings[self._other]
        negative_log_likelihood = self._games @ np.logaddexp(0, lead) - self._points @ lead
        return float(negative_log_likelihood + ratings @ self._prior @ ratings / 2)

    def derivatives(self, ratings: _Vector) -> tuple[_Vector, _Vector]:
        """Return the gradient and the Hessian of the loss."""
        chance = (1 + np.tanh((ratings[self._own] - ratings[self._other]) / 2)) / 2
        gradient, hessian = self._prior @ ratings, self._prior.copy()
        excess = self._games * chance - self._points
        np.add.at(gradient, self._own, excess)
        np.add.at(gradient, self._other, -excess)
        _couple(hessian, self._own, self._other, self._games * chance * (1 - chance))
        return gradient, hessian


def _couple(matrix: _Vector, one: Any, other: Any, weight: float | _Vector) -> None:
    """Add the Hessian of `weight` * (x[one] - x[other])**2 / 2. The indices may be arrays."""
    for row, column in ((one, other), (other, one)):
        np.add.at(matrix, (row, row), weight)
        np.add.at(matrix, (row, column), -weight)


def fit(snapshots: Mapping[TrialStep, SnapshotRecord]) -> dict[TrialStep, Rating]:
    """Return the most probable rating of each snapshot, found by Newton's method.

    Ratings are rounded to whole points, so that the same games give the same ratings.
    """
    if not snapshots:
        return {}
    with single_threaded():
        return _fit(snapshots)


def _fit(snapshots: Mapping[TrialStep, SnapshotRecord]) -> dict[TrialStep, Rating]:
    posterior, ratings = _Posterior(snapshots), np.zeros(len(snapshots))
    for _ in range(100):
        gradient, hessian = posterior.derivatives(ratings)
        step, before = np.linalg.solve(hessian, gradient), posterior.loss(ratings)
        while abs(step).max() > 1e-3 and posterior.loss(ratings - step) > before:
            step /= 2
        ratings -= step
        if abs(step).max() <= 1e-3:
            break
    covariance = np.linalg.inv(hessian)
    variances = covariance.diagonal() - 2 * covariance.mean(0) + covariance.mean()
    errors = np.sqrt(variances.clip(0))
    return {
        snapshot_id: Rating(float(round(_ELO * rating)), float(math.ceil(_ELO * error)))
        for snapshot_id, rating, error in zip(snapshots, ratings, errors, strict=True)
    }
