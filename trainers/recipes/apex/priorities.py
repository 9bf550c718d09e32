"""A sum tree, which draws rows in proportion to their weights."""

import numpy as np

from rungway.trainers.recipes.agents.actions import Array

_BRANCHES = 32  # Each level costs several NumPy calls, so a wide tree is quicker than a binary one.


class SumTree:
    def __init__(self, size: int) -> None:
        self._levels: list[Array] = []  # from the leaves up, each with a row for a node's children
        while not self._levels or size > 1:
            size = -(-size // _BRANCHES)
            self._levels.append(np.zeros((size, _BRANCHES)))

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def weights(self, rows: Array) -> Array:
        found: Array = self._levels[0].reshape(-1)[rows]
        return found

    def set(self, rows: Array, weights: Array) -> None:
        for level in self._levels:
            level.reshape(-1)[rows] = weights
            # Summing afresh keeps rounding errors from adding up, as adding the change would not.
            rows = np.unique(rows // _BRANCHES)
            weights = level[rows].sum(1)

    def draw(self, count: int, rng: np.random.Generator) -> Array:
        """Draw rows independently. One with a weight of 0 is never drawn."""
        rows = np.zeros(count, np.int64)
        for level in reversed(self._levels):
            ends = level[rows].cumsum(1)
            marks = (1 - rng.random((count, 1))) * ends[:, -1:]
            rows = rows * _BRANCHES + (ends < marks).sum(1)
        return rows
