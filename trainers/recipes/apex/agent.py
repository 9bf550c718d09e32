"""An agent that acts by action values, and its built-in duelling networks."""

import itertools
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import nn

from rungway.trainers.common.errors import LoadError
from rungway.trainers.recipes.agents.actions import Array, Head
from rungway.trainers.recipes.agents.agent import Agent, ObservationBatch
from rungway.trainers.recipes.agents.policies import (
    SMALLEST_IMAGE,
    PolicyBuilder,
    count_in,
    dqn_convolutions,
    scale_of,
)
from rungway.trainers.recipes.models import activation_named


class _Duelling(nn.Module):
    """A body, and one layer that gives each action's advantage and then the state's value."""

    def __init__(self, body: nn.Module, features: int, actions: int, space: spaces.Box) -> None:
        super().__init__()
        self.body, self.streams = body, nn.Linear(features, actions + 1)
        self._scale = scale_of(space)

    def forward(self, observations: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scaled = observations if self._scale == 1 else observations * self._scale
        both = self.streams(self.body(scaled))
        return both[:, :-1], both[:, -1]


class _Rows(nn.Module):
    """Flattens each observation, even one that is a single number."""

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return observations.reshape(len(observations), -1)


class _ChannelsFirst(nn.Module):
    def __init__(self, axis: int) -> None:
        super().__init__()
        self._axis = axis

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return images.movedim(self._axis, 1)


def _mlp(space: spaces.Box, actions: int, params: Mapping[str, Any]) -> nn.Module:
    hidden = [count_in(params, "width", 128)] * count_in(params, "depth", 2)
    sizes, activation = [math.prod(space.shape), *hidden], params.get("activation", "relu")
    body = nn.Sequential(_Rows())
    for pair in itertools.pairwise(sizes):
        body.extend([nn.Linear(*pair), activation_named(activation)()])
    return _Duelling(body, sizes[-1], actions, space)


def _cnn(space: spaces.Box, actions: int, params: Mapping[str, Any]) -> nn.Module:
    """Build DQN's convolutions, or for small images MinAtar's one (Young and Tian)."""
    if len(shape := space.shape) != 3 or sorted(shape)[1] < 3:
        raise LoadError(
            f"the cnn policy needs images with an axis of channels, not observations of {shape}"
        )
    # A small image may have as many channels as rows, but its two sides are alike.
    is_first = shape[0] != shape[1] and (shape[1] == shape[2] or shape[0] < shape[2])
    channels, is_small = shape[0 if is_first else 2], sorted(shape)[1] < SMALLEST_IMAGE
    small = nn.Sequential(nn.Conv2d(channels, 16, 3), nn.ReLU(), nn.Flatten())
    body = nn.Sequential(_ChannelsFirst(1 if is_first else 3))
    body.extend(small if is_small else dqn_convolutions(channels))
    width = count_in(params, "width", 128 if is_small else 512)
    body.extend([nn.Linear(body(torch.zeros(1, *shape)).numel(), width), nn.ReLU()])
    return _Duelling(body, width, actions, space)


def action_values(model: nn.Module, observations: torch.Tensor) -> torch.Tensor:
    """Join a duelling network's advantages and values."""
    advantages, values = model(observations)
    joined: torch.Tensor = advantages + (values.reshape(-1, 1) - advantages.mean(1, keepdim=True))
    return joined


class QAgent(Agent):
    """An agent of the `apex` recipe. It takes the legal action with the highest value.

    Give it the `params` and `policy` of its trial, and load the trial's weights into `model`.
    """

    policies: ClassVar[Mapping[str, PolicyBuilder]] = {"mlp": _mlp, "cnn": _cnn}

    def _head_for(self, space: Space[Any]) -> Head:
        if not isinstance(space, spaces.Discrete):
            raise LoadError(
                f"apex needs Discrete actions, not {space!r:.80}; use the impala recipe"
            )
        return super()._head_for(space)

    def _outputs(self, observations: torch.Tensor) -> torch.Tensor:
        return action_values(self.model, observations)

    def act(self, observation: Any, mask: Array | None = None, *, greedy: bool = True) -> Any:
        """Return the best action for one observation, as the environment gives it."""
        if not greedy:
            raise ValueError("action values give no distribution to sample from")
        return super().act(observation, mask, greedy=True)

    def actions(
        self, sight: ObservationBatch, luck: np.random.Generator, blunders: float = 0
    ) -> Array:
        return self.head.decode(self.head.draw(self.outputs(sight), None))
