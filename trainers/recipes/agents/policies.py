"""The built-in policies. Each maps a batch of observations to its actions' outputs and a value."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from gymnasium import spaces
from torch import nn

from rungway.trainers.common.errors import LoadError
from rungway.trainers.recipes.models import activation_named

SMALLEST_IMAGE = 36
PolicyBuilder = Callable[[spaces.Box, int, Mapping[str, Any]], nn.Module]
"""Takes the observations' space, the number of outputs and the parameters."""


def _near_zero(layer: nn.Linear) -> nn.Linear:
    """Scale a layer down, so that the initial policy tries all actions alike."""
    with torch.no_grad():
        layer.weight.mul_(0.01)
        layer.bias.zero_()
    return layer


def count_in(params: Mapping[str, Any], name: str, default: int) -> int:
    if not isinstance(value := params.get(name, default), int) or value < 0:
        raise ValueError(f"{name} must be a whole number; got {value!r:.60}")
    return value


def scale_of(space: spaces.Box) -> float:
    return 1 / 255 if space.dtype == "uint8" and space.high.max() == 255 else 1


class Mlp(nn.Module):
    """Separate networks for the policy and the value.

    In a shared one, a value in the hundreds would drown the policy's gradient.
    """

    def __init__(self, space: spaces.Box, outputs: int, params: Mapping[str, Any]) -> None:
        super().__init__()
        sizes = [math.prod(space.shape)] + [count_in(params, "width", 64)] * count_in(
            params, "depth", 2
        )
        activation = activation_named(params.get("activation", "tanh"))

        def hidden() -> list[nn.Module]:
            pairs = itertools.pairwise(sizes)
            return [layer for pair in pairs for layer in (nn.Linear(*pair), activation())]

        self.actor = nn.Sequential(*hidden(), _near_zero(nn.Linear(sizes[-1], outputs)))
        self.critic = nn.Sequential(*hidden(), nn.Linear(sizes[-1], 1))
        self._scale = scale_of(space)

    def act(self, observations: torch.Tensor) -> torch.Tensor:
        """Compute only the actions' outputs, since an actor does not need the value."""
        outputs: torch.Tensor = self.actor(self._flat(observations))
        return outputs

    def forward(self, observations: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        flat = self._flat(observations)
        return self.actor(flat), self.critic(flat)

    def _flat(self, observations: torch.Tensor) -> torch.Tensor:
        flat = observations.reshape(len(observations), -1)
        return flat if self._scale == 1 else flat * self._scale


def dqn_convolutions(channels: int) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Conv2d(channels, 32, 8, 4), nn.ReLU()),
        *(nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Flatten()),
    )


class Cnn(nn.Module):
    """DQN's convolutions (Mnih et al.). The channels are the shorter of the first and last axis."""

    def __init__(self, space: spaces.Box, outputs: int, params: Mapping[str, Any]) -> None:
        super().__init__()
        shape, width = space.shape, count_in(params, "width", 512)
        if len(shape) != 3 or sorted(shape)[1] < SMALLEST_IMAGE:
            raise LoadError(
                f"the cnn policy needs images of {SMALLEST_IMAGE} pixels a side or more, with an "
                f"axis of channels; the observations' shape is {shape}"
            )
        self._channels, self._scale = 1 if shape[0] < shape[2] else 3, scale_of(space)
        convolutions = dqn_convolutions(shape[self._channels - 1])
        features = convolutions(torch.zeros(1, *shape).movedim(self._channels, 1)).numel()
        self.body = nn.Sequential(*convolutions, nn.Linear(features, width), nn.ReLU())
        self.actor, self.critic = _near_zero(nn.Linear(width, outputs)), nn.Linear(width, 1)

    def forward(self, observations: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        features = self.body(observations.movedim(self._channels, 1) * self._scale)
        return self.actor(features), self.critic(features)


POLICIES: dict[str, PolicyBuilder] = {"mlp": Mlp, "cnn": Cnn}
