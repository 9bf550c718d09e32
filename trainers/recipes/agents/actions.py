"""From a policy's outputs to actions. Actors draw in NumPy, which is quicker on small batches."""

import itertools
import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from numpy.typing import NDArray

from rungway.trainers.common.errors import LoadError
from rungway.trainers.parallel.devices import upload

Array = NDArray[Any]
ILLEGAL = -1e9
"""The logit of a masked action."""
_LOG_SPREADS = (-7.0, 2.0)


class Head(ABC):
    """The distribution of actions.

    A draw is a row of `parts` numbers, which `decode` turns into an action of the space.
    """

    outputs: int
    parts: int

    @abstractmethod
    def draw(self, outputs: Array, rng: np.random.Generator | None) -> Array:
        """Sample from the distribution. Without a generator, return the likeliest draw."""

    @abstractmethod
    def decode(self, draws: Array) -> Array: ...

    @abstractmethod
    def log_prob_and_entropy(
        self, outputs: torch.Tensor, draws: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each draw's log probability, and the entropy."""

    def out_of_range_penalty(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return a penalty for each row whose outputs have left the range in which they matter."""
        return outputs.new_zeros(len(outputs))


class _Choices(Head):
    def __init__(self, space: Space[Any], sizes: list[int]) -> None:
        self.outputs, self.parts = sum(sizes), len(sizes)
        self._space, self._start = space, getattr(space, "start", 0)
        edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
        self._slices = [slice(*edge) for edge in edges]
        self._firsts = torch.tensor([part.start for part in self._slices])

    def draw(self, outputs: Array, rng: np.random.Generator | None) -> Array:
        noisy = outputs + rng.gumbel(size=outputs.shape) if rng else outputs
        return np.array([noisy[:, part].argmax(1) for part in self._slices]).T

    def decode(self, draws: Array) -> Array:
        shaped: Array = draws.reshape(-1, *self._space.shape or ()) + self._start
        return shaped.astype(self._space.dtype, copy=False)

    def log_prob_and_entropy(
        self, outputs: torch.Tensor, draws: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        logs = [outputs[:, part].log_softmax(1) for part in self._slices]
        joined = logs[0] if self.parts == 1 else torch.cat(logs, 1)
        places = draws.long() + upload(self._firsts, draws.device)
        return joined.gather(1, places).sum(1), -(joined.exp() * joined).sum(1)


class _Normal(Head):
    """A diagonal Gaussian, whose outputs are the means and then the log standard deviations.

    Where the space has bounds, they are mapped to ±1.
    """

    def __init__(self, space: spaces.Box) -> None:
        self.parts = math.prod(space.shape)
        self.outputs, self._space = 2 * self.parts, space
        is_bounded = space.bounded_below & space.bounded_above
        low, high = np.where(is_bounded, space.low, -1.0), np.where(is_bounded, space.high, 1.0)
        self._is_bounded = torch.from_numpy(is_bounded.ravel())
        self._middle, self._reach = low / 2 + high / 2, high / 2 - low / 2

    def draw(self, outputs: Array, rng: np.random.Generator | None) -> Array:
        means, logs = outputs[:, : self.parts], outputs[:, self.parts :].clip(*_LOG_SPREADS)
        drawn: Array = means + np.exp(logs) * rng.standard_normal(means.shape) if rng else means
        return drawn

    def decode(self, draws: Array) -> Array:
        space = self._space
        actions: Array = self._middle + self._reach * draws.reshape(-1, *space.shape)
        actions = actions.round() if np.issubdtype(space.dtype, np.integer) else actions
        return actions.clip(space.low, space.high).astype(space.dtype)

    def log_prob_and_entropy(
        self, outputs: torch.Tensor, draws: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        means, logs = outputs[:, : self.parts], outputs[:, self.parts :].clamp(*_LOG_SPREADS)
        width = (logs + math.log(2 * math.pi) / 2).sum(1)
        return -((draws - means) / logs.exp()).square().sum(1) / 2 - width, width + self.parts / 2

    def out_of_range_penalty(self, outputs: torch.Tensor) -> torch.Tensor:
        """Penalize means past a bound, where draws are clipped and no reward corrects them."""
        is_bounded = upload(self._is_bounded, outputs.device)
        excess = (outputs[:, : self.parts].abs() - 1).relu() * is_bounded
        return excess.square().sum(1)


def head_for(space: Space[Any]) -> Head:
    match space:
        case spaces.Discrete():
            return _Choices(space, [int(space.n)])
        case spaces.MultiDiscrete():
            return _Choices(space, space.nvec.ravel().tolist())
        case spaces.MultiBinary():
            return _Choices(space, [2] * math.prod(space.shape))
        case spaces.Box():
            return _Normal(space)
    raise LoadError(
        f"actions must be Discrete, MultiDiscrete, MultiBinary or Box, not {space!r:.80}; "
        "wrap the environment in a function of your own"
    )
