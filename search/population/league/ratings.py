"""Elo ratings, fitted to all games at once under the Bradley-Terry model.

A draw is half a win. The prior is that of Coulom's Whole-History Rating: a snapshot is about as
strong as the one that it was trained from. So one that has played nothing has a rating too.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rungway.search.population.league.match_history import Snapshot
from rungway.search.search import Point

_ELO = 400 / math.log(10)  # for one unit of log odds
_FIRST_SPREAD, _DRIFT = 400 / _ELO, 200 / _ELO
_Vector = NDArray[np.float64]


class Rating(NamedTuple):
    value: float
    error: float
    """The standard error of its difference from the league's mean, as only differences count."""


class _Posterior:
    def __init__(self, snapshots: Mapping[Point, Snapshot]) -> None:
        place = {point: at for at, point in enumerate(snapshots)}
        rows = [
            (place[point], place[other], score.points, score.games)
            for point, snapshot in snapshots.items()
            for other, score in snapshot.scores.items()
        ]
        table = np.array(rows, float).reshape(-1, 4).T
        self._own, self._other = table[:2].astype(int)
        self._points, self._games = table[2:]
        self._prior = np.zeros((len(place), len(place)))
        for at, snapshot in enumerate(snapshots.values()):
            if snapshot.forebear is None:
                self._prior[at, at] += _FIRST_SPREAD**-2
            else:
                _tie(self._prior, at, place[snapshot.forebear], _DRIFT**-2)

    def loss(self, ratings: _Vector) -> float:
        lead = ratings[self._own] - ratings[self._other]
        surprise = self._games @ np.logaddexp(0, lead) - self._points @ lead
        return float(surprise + ratings @ self._prior @ ratings / 2)

    def slopes(self, ratings: _Vector) -> tuple[_Vector, _Vector]:
        """The loss's gradient and Hessian."""
        chance = (1 + np.tanh((ratings[self._own] - ratings[self._other]) / 2)) / 2
        gradient, hessian = self._prior @ ratings, self._prior.copy()
        excess = self._games * chance - self._points
        np.add.at(gradient, self._own, excess)
        np.add.at(gradient, self._other, -excess)
        _tie(hessian, self._own, self._other, self._games * chance * (1 - chance))
        return gradient, hessian


def _tie(matrix: _Vector, one: Any, other: Any, by: float | _Vector) -> None:
    """`one` and `other` are places, or arrays of them."""
    for row, column in ((one, other), (other, one)):
        np.add.at(matrix, (row, row), by)
        np.add.at(matrix, (row, column), -by)


def fit(snapshots: Mapping[Point, Snapshot]) -> dict[Point, Rating]:
    """By Newton's method, and rounded to whole points: the same games give the same ratings."""
    if not snapshots:
        return {}
    posterior, ratings = _Posterior(snapshots), np.zeros(len(snapshots))
    for _ in range(100):
        gradient, hessian = posterior.slopes(ratings)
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
        point: Rating(float(round(_ELO * rating)), float(math.ceil(_ELO * error)))
        for point, rating, error in zip(snapshots, ratings, errors, strict=True)
    }
