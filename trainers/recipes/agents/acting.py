"""Playing: unrolls for the learner, and whole episodes to test an agent."""

from collections.abc import Callable, KeysView
from typing import Any

import numpy as np
import torch

from rungway.trainers.recipes.agents.actions import Array
from rungway.trainers.recipes.agents.agent import Agent
from rungway.trainers.recipes.agents.environments import Steppable

LONGEST_TEST = 27_000
"""The most frames of a test episode, for an environment that has no time limit."""


class ArrayBuffer:
    """Named arrays in one block of memory, which travels as one message."""

    def __init__(self, fields: list[tuple[str, Any, tuple[int, ...]]]) -> None:
        block = np.zeros(1, np.dtype(fields, align=True))
        self.message = torch.from_numpy(block.view(np.uint8))
        self._arrays = {name: block[name].reshape(shape) for name, _, shape in fields}

    def __getitem__(self, name: str) -> Array:
        return self._arrays[name]

    @property
    def names(self) -> KeysView[str]:
        return self._arrays.keys()


def blank_unroll(
    agent: Agent, length: int, size: int, has_last_outputs: bool = False
) -> ArrayBuffer:
    """Allocate the buffer for one unroll.

    `is_frame` is false in the slot between two episodes. `version` is that of the actor's weights.
    With `has_last_outputs`, there are outputs for the observation after the last move too.
    """
    space, slots = agent.senses.space, (length, size)
    return ArrayBuffer(
        [
            ("observations", space.dtype, (length + 1, size, *space.shape)),
            ("outputs", np.float32, (length + has_last_outputs, size, agent.head.outputs)),
            ("draws", np.float32, (*slots, agent.head.parts)),
            ("rewards", np.float32, slots),
            ("terminated", bool, slots),
            ("is_frame", bool, slots),
            ("version", np.float64, (1,)),
        ]
    )


class Actor:
    """Plays in a batch of environments, and records unrolls for the learner."""

    def __init__(
        self,
        agent: Agent,
        envs: Steppable,
        seed: int,
        draw: Callable[[Array, np.random.Generator], Array] | None = None,
    ) -> None:
        """`draw` chooses actions from the outputs. By default it samples their distribution."""
        self._draw = draw or agent.head.draw
        self._agent, self._envs, self._rng = agent, envs, np.random.default_rng(seed)
        self._observed = envs.reset(seed)
        self._has_ended: Array = np.zeros(envs.size, bool)

    def fill(self, unroll: ArrayBuffer, version: int) -> None:
        agent, observed = self._agent, self._observed
        unroll["version"][0] = version
        for time in range(len(unroll["rewards"])):
            unroll["observations"][time] = observed.observations
            unroll["outputs"][time] = outputs = agent.outputs(observed)
            unroll["draws"][time] = draws = self._draw(outputs, self._rng)
            unroll["is_frame"][time] = ~self._has_ended
            observed, rewards, terminated, truncated = self._envs.step(agent.head.decode(draws))
            unroll["rewards"][time], unroll["terminated"][time] = rewards, terminated
            self._has_ended = terminated | truncated
        unroll["observations"][-1], self._observed = observed.observations, observed
        if len(unroll["outputs"]) > len(unroll["rewards"]):
            unroll["outputs"][-1] = agent.outputs(observed)


def play_once(agent: Agent, envs: Steppable, seed: int) -> Array:
    """Return the total reward of each environment's first episode.

    Counting later episodes would favour the short ones.
    """
    rng, observed = np.random.default_rng(seed), envs.reset(seed)
    returns, is_playing = np.zeros(envs.size), np.ones(envs.size, bool)
    for _ in range(LONGEST_TEST):
        observed, rewards, terminated, truncated = envs.step(agent.actions(observed, rng))
        returns += rewards * is_playing
        is_playing &= ~(terminated | truncated)
        if not is_playing.any():
            break
    return returns
