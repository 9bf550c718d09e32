"""Gaussian-process regression with a Matérn 5/2 kernel and a length scale for each parameter.

scikit-learn's takes no priors, and a fit to a handful of trials depends on them.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, optimize, special

from rungway.search.samplers.unit_cube import Array

# Log-normal priors, each as a median and the standard deviation of the logarithm.
_LENGTH_PRIOR = 0.35, 1.0  # The median grows with the root of the number of parameters.
_SIGNAL_PRIOR = 1.0, 1.0
_NOISE_PRIOR = 0.0025, 2.0
_MOST_DEVIATIONS = 4
_EVALUATIONS = 15
_JITTER = 1e-8


class Kernel(NamedTuple):
    """A length scale for each column of the points, and the variances of signal and noise."""

    lengths: Array
    signal: float
    noise: float

    def between(self, points: Array, others: Array) -> Array:
        """Return the covariances of two sets of points, without the noise."""
        left, right = points / self.lengths, others / self.lengths
        squares = (left**2).sum(1)[:, None] + (right**2).sum(1) - 2 * left @ right.T
        radii = np.sqrt(5 * np.maximum(squares, 0))
        covariances: Array = self.signal * (1 + radii + radii**2 / 3) * np.exp(-radii)
        return covariances


def fit_kernel(
    points: Array, values: Array, parameters: NDArray[np.intp], evaluations: int = _EVALUATIONS
) -> Kernel:
    """Find the most probable kernel for standardised values.

    `parameters` gives each column's parameter. The columns of one choice share a length scale.
    """
    count, dimensions = len(points), parameters.max() + 1
    gaps = np.square(points[:, None] - points).reshape(count**2, -1)
    gaps = gaps @ (parameters[:, None] == np.arange(dimensions))
    length_prior = _LENGTH_PRIOR[0] * math.sqrt(dimensions), _LENGTH_PRIOR[1]
    medians, spreads = np.array([*[length_prior] * dimensions, _SIGNAL_PRIOR, _NOISE_PRIOR]).T

    def loss(deviations: Array) -> tuple[float, Array]:
        """Return the negative log posterior and its gradient."""
        tried = medians * np.exp(spreads * deviations)
        weights, (signal, noise) = tried[:-2] ** -2, tried[-2:]
        radii = np.sqrt(5 * (gaps @ weights)).reshape(count, count)
        decay = signal * np.exp(-radii)
        covariance = (1 + radii + radii**2 / 3) * decay
        whitener = _whitener(covariance, np.full(count, noise))
        inverse = whitener.T @ whitener
        residuals = values - inverse.sum(0) @ values / inverse.sum()
        solved = inverse @ residuals
        slope = (inverse - np.outer(solved, solved)) / 2
        by_length = 5 / 3 * weights * ((slope * (1 + radii) * decay).ravel() @ gaps)
        gradient = np.r_[by_length, (slope * covariance).sum(), noise * slope.trace()]
        misfit = residuals @ solved / 2 - np.log(whitener.diagonal()).sum()
        return misfit + deviations @ deviations / 2, gradient * spreads + deviations

    found = optimize.minimize(
        loss,
        np.zeros(dimensions + 2),
        jac=True,
        method="L-BFGS-B",
        bounds=optimize.Bounds(-_MOST_DEVIATIONS, _MOST_DEVIATIONS),
        options={"maxfun": evaluations, "ftol": 1e-3},
    )
    fitted = medians * np.exp(spreads * found.x)
    return Kernel(fitted[parameters], fitted[-2], fitted[-1])


def _whitener(covariance: Array, noises: Array) -> Array:
    """Return the inverse of the Cholesky factor of a noisy covariance."""
    noisy = covariance + np.diag(noises + _JITTER * (1 + covariance.diagonal()))
    inverse: Array = linalg.lapack.dtrtri(np.linalg.cholesky(noisy), lower=True)[0]
    return inverse


class GaussianProcess:
    """The posterior after some values. A `pending` point is believed to score the mean there."""

    def __init__(self, kernel: Kernel, points: Array, values: Array, pending: Array) -> None:
        self._kernel, self._points = kernel, np.r_[points, pending]
        count, zeros = len(points), np.zeros(len(pending))
        noises = np.r_[np.full(count, kernel.noise), zeros]
        self._whitener = _whitener(kernel.between(self._points, self._points), noises)
        known = self._whitener[:count, :count]
        ones = known.sum(1)
        # Unlike the plain mean, this is not pulled down by a cluster of trials around the best.
        self._mean = ones @ (known @ values) / (ones @ ones)
        self._whitened = np.r_[known @ (values - self._mean), zeros]
        # Under noise, the lowest value that was seen is too low to be beaten.
        self._lowest = self.predict(self._points)[0].min()

    def predict(self, points: Array) -> tuple[Array, Array]:
        """Return the means and the standard deviations at these points."""
        projected = self._kernel.between(points, self._points) @ self._whitener.T
        variances = self._kernel.signal - np.einsum("ij,ij->i", projected, projected)
        return self._mean + projected @ self._whitened, np.sqrt(np.maximum(variances, 1e-12))

    def mean_at(self, points: Array) -> Array:
        weights = self._whitener.T @ self._whitened
        means: Array = self._mean + self._kernel.between(points, self._points) @ weights
        return means

    def left_out_errors(self) -> Array:
        """Return how far each value is from what all the others predict for it."""
        errors: Array = self._whitener.T @ self._whitened / np.square(self._whitener).sum(0)
        return errors

    def expected_improvement(self, points: Array) -> Array:
        """Return how far each point is expected to fall below the lowest mean so far."""
        means, deviations = self.predict(points)
        z = np.maximum((self._lowest - means) / deviations, -30)
        density = np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
        improvements: Array = deviations * (z * special.ndtr(z) + density)
        return improvements
