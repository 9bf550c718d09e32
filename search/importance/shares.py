"""How much of the result's variation over the whole space each parameter causes.

The shares are total Sobol indices of a model of the results. They are taken over the space, and not
over the trials, so it does not matter where a sampler has concentrated those.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rungway.search.blas import single_threaded
from rungway.search.samplers.gaussian_process import GaussianProcess, fit_kernel
from rungway.search.samplers.unit_cube import Array, UnitCube
from rungway.spec.configurations import Space
from rungway.wire import Params

_MOST_FITTED = 150
_PROBES = 400
_RESAMPLES, _RESAMPLED_SHARE = 8, 0.75
FEWEST_RESULTS = 10
LEAST_EXPLAINED = 0.3
_FIT_EVALUATIONS = 40


class Shares(NamedTuple):
    shares: dict[str, float]
    ranges: dict[str, tuple[float, float]]
    """The lowest and the highest share, when a quarter of the trials is left out."""
    explained: float
    """The share of the variance at the first step that the model predicts for an unseen trial."""


class _Model(NamedTuple):
    process: GaussianProcess
    scale: float
    explained: float


@single_threaded()
def estimate_shares(space: Space, configurations: Sequence[Params], scores: Array) -> Shares:
    """Estimate the shares. `scores` has a row for each configuration, and a column for each step.

    A score is NaN where a trial did not get that far. So the first step is modelled from all
    trials, and each later one only as the change that its survivors showed.
    """
    cube = UnitCube(space)
    units = cube.encode(configurations)
    varied = [at for at, column in enumerate(units.T) if len(np.unique(column)) > 1]
    if not varied:
        return Shares({}, {}, 0)
    features, generator = cube.features(units), np.random.default_rng(0)
    scores = _compressed(scores, _spread_out(features, generator))
    changes = np.diff(scores, prepend=0)
    probes = _probes(cube, units, varied, generator)

    def estimate(kept: NDArray[np.bool_]) -> tuple[Array, float]:
        models = []
        for change in changes.T:
            known = np.flatnonzero(kept & ~np.isnan(change))
            chosen = known[_spread_out(features[known], generator)]
            models.append(_fit(features[chosen], change[chosen], cube))
        first, *later = models
        if first is None:
            return np.zeros(len(varied)), 0
        useful = [first, *(m for m in later if m and m.explained >= LEAST_EXPLAINED)]
        base, *changed = (
            sum(model.scale * model.process.mean_at(points) for model in useful)
            for points in probes
        )
        effects = np.square(np.array(changed) - base).mean(1)
        return effects / max(effects.sum(), 1e-300), first.explained

    whole, explained = estimate(np.ones(len(units), bool))
    parts = (
        estimate(generator.random(len(units)) < _RESAMPLED_SHARE)[0] for _ in range(_RESAMPLES)
    )
    found, names = np.array([whole, *parts]), [cube.names[at] for at in varied]
    ranges = zip(found.min(0).tolist(), found.max(0).tolist(), strict=True)
    return Shares(
        dict(zip(names, whole.tolist(), strict=True)),
        dict(zip(names, ranges, strict=True)),
        explained,
    )


def _spread_out(features: Array, generator: np.random.Generator) -> NDArray[np.intp]:
    """Choose points that cover the space: each next one is the furthest from those before."""
    if len(features) <= _MOST_FITTED:
        return np.arange(len(features))
    chosen, gaps = [int(generator.integers(len(features)))], np.full(len(features), np.inf)
    while len(chosen) < _MOST_FITTED:
        gaps = np.minimum(gaps, np.square(features - features[chosen[-1]]).sum(1))
        gaps[chosen[-1]] = -1
        chosen.append(int(gaps.argmax()))
    return np.array(chosen)


def _compressed(scores: Array, typical: NDArray[np.intp]) -> Array:
    """Put very bad scores on a log scale, or a few would be all the variation. inf is the worst."""
    finite = np.where(np.isinf(scores), np.nan, scores)
    lowest, first = np.nanmin(finite), finite[typical, 0]
    edge = np.nanquantile(first, 0.9, method="higher") - lowest
    excess = (finite - lowest) / (edge or 1)
    compressed: Array = np.where(excess > 1, 1 + np.log(np.maximum(excess, 1)), excess)
    compressed[np.isinf(scores)] = np.nanmax(compressed)
    return compressed


def _probes(
    cube: UnitCube, units: Array, varied: list[int], generator: np.random.Generator
) -> list[Array]:
    """Draw random points, and for each varied parameter the same points with it drawn again."""
    base, others = np.tile(np.nan_to_num(units[0], nan=0.5), (2, _PROBES, 1))
    base[:, varied], others[:, varied] = generator.random((2, _PROBES, len(varied)))
    columns = np.arange(cube.dimensions)
    changed = [np.where(columns == at, others, base) for at in varied]
    return [cube.features(cube.snap(np.asarray(each, float))) for each in [base, *changed]]


def _fit(features: Array, values: Array, cube: UnitCube) -> _Model | None:
    if (
        len(values) < FEWEST_RESULTS * _RESAMPLED_SHARE / 2
        or not (scale := float(values.std())) > 1e-12
    ):
        return None
    values = (values - values.mean()) / scale
    kernel = fit_kernel(features, values, cube.feature_parameters, _FIT_EVALUATIONS)
    process = GaussianProcess(kernel, features, values, features[:0])
    return _Model(process, scale, max(0.0, 1 - float(np.square(process.left_out_errors()).mean())))
