"""Playing: unrolls for the learner, and whole episodes to test an agent."""

from typing import Any

import numpy as np
import torch

from rungway.trainers.recipes.impala.actions import Array
from rungway.trainers.recipes.impala.agent import Agent
from rungway.trainers.recipes.impala.environments import VectorEnvironment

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


def blank_unroll(agent: Agent, length: int, size: int) -> ArrayBuffer:
    """Allocate the buffer for one unroll.

    `is_frame` is false in the slot between two episodes. `version` is that of the actor's weights.
    """
    space, slots = agent.senses.space, (length, size)
    return ArrayBuffer(
        [
            ("observations", space.dtype, (length + 1, size, *space.shape)),
            ("outputs", np.float32, (*slots, agent.head.outputs)),
            ("draws", np.float32, (*slots, agent.head.parts)),
            ("rewards", np.float32, slots),
            ("terminated", bool, slots),
            ("is_frame", bool, slots),
            ("version", np.int64, (1,)),
        ]
    )


class Actor:
    """Plays in a batch of environments, and records unrolls for the learner."""

    def __init__(self, agent: Agent, envs: VectorEnvironment, seed: int) -> None:
        self._agent, self._envs, self._rng = agent, envs, np.random.default_rng(seed)
        self._observed = envs.reset(seed)
        self._has_ended: Array = np.zeros(envs.size, bool)

    def fill(self, unroll: ArrayBuffer, version: int) -> None:
        agent, observed = self._agent, self._observed
        unroll["version"][0] = version
        for time in range(len(unroll["rewards"])):
            unroll["observations"][time] = observed.observations
            unroll["outputs"][time] = outputs = agent.outputs(observed)
            unroll["draws"][time] = draws = agent.head.draw(outputs, self._rng)
            unroll["is_frame"][time] = ~self._has_ended
            observed, rewards, terminated, truncated = self._envs.step(agent.head.decode(draws))
            unroll["rewards"][time], unroll["terminated"][time] = rewards, terminated
            self._has_ended = terminated | truncated
        unroll["observations"][-1], self._observed = observed.observations, observed


def play_once(agent: Agent, envs: VectorEnvironment, seed: int) -> Array:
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
