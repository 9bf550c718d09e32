"""Lets the parameters' `default` values guide the first trials, as PriorBand does with a prior."""

import random
from collections.abc import Iterator

import numpy as np

from rungway.search.samplers.unit_cube import UnitCube
from rungway.spec.configurations import Space
from rungway.wire import Params

_SPREAD = 0.15  # of a range
_REDRAWN_SHARE = 0.25  # of the choices
_CANDIDATES = 16


def near_defaults(space: Space, generator: random.Random) -> Iterator[Params]:
    """Yield configurations around the defaults. A parameter without one is drawn at random."""
    cube = UnitCube(space)
    (centre,) = cube.encode([space.defaults])
    numbers = np.random.default_rng(generator.getrandbits(64))
    for _ in range(_CANDIDATES):
        moved = centre + _SPREAD * numbers.normal(size=centre.shape) * (cube.categories == 0)
        is_redrawn = (cube.categories > 0) & (numbers.random(centre.shape) < _REDRAWN_SHARE)
        drawn = numbers.random(centre.shape)
        yield cube.decode(np.where(is_redrawn | np.isnan(centre), drawn, np.clip(moved, 0, 1)))
