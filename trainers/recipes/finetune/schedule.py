"""Which examples each update of a trial trains on, and at what learning rate."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from rungway.trainers.recipes.finetune.adapter import whole_number
from rungway.trainers.recipes.finetune.examples import Indices
from rungway.trainers.recipes.supervised.optimization import rate_factor

BATCH_SIZE = 8


class Update(NamedTuple):
    position: int
    """How many examples the trial has trained on before it."""
    indices: Indices
    rate_factor: float


class Schedule:
    """Cuts the epochs into steps of equally many examples.

    Batches are those of a shuffling loader, and each belongs to the step in which it begins. So the
    number of steps changes nothing that is learnt, and a clone can go on with another batch size.
    """

    def __init__(
        self, indices: Indices, epochs: float, max_steps: int, params: Mapping[str, Any], seed: int
    ) -> None:
        self.batch_size = whole_number(params, "batch_size", BATCH_SIZE)
        self._count, self._params, self._max_steps = len(indices), params, max_steps
        self._total = max(round(epochs * len(indices)), 1)
        self.examples_a_step = self._total / max_steps
        self._order = functools.lru_cache(1)(
            lambda epoch: np.random.default_rng((seed, epoch)).permutation(indices)
        )

    def updates(self, step: int, position: int) -> Iterator[Update]:
        """Yield the updates that are left until the end of a step."""
        while position * self._max_steps < self._total * step:
            epoch, start = divmod(position, self._count)
            size = min(self.batch_size, self._total - position)
            indices = self._order(epoch)[start : start + size]
            begin, end = (
                at * self._max_steps / self._total for at in (position, position + len(indices))
            )
            yield Update(position, indices, rate_factor(self._params, self._max_steps, begin, end))
            position += len(indices)
