"""Playing: unrolls for the learner, and whole episodes to test an agent."""

from typing import Any

import numpy as np
import torch

from rungway.trainers.recipes.impala.actions import Array
from rungway.trainers.recipes.impala.agent import Agent
from rungway.trainers.recipes.impala.worlds import World

LONGEST_TEST = 27_000
"""In frames of one episode, for an environment that has no time limit."""


class Parcel:
    """Named arrays in one block of memory, which travels as one message."""

    def __init__(self, fields: list[tuple[str, Any, tuple[int, ...]]]) -> None:
        block = np.zeros(1, np.dtype(fields, align=True))
        self.message = torch.from_numpy(block.view(np.uint8))
        self._arrays = {name: block[name].reshape(shape) for name, _, shape in fields}

    def __getitem__(self, name: str) -> Array:
        return self._arrays[name]


def blank_unroll(agent: Agent, length: int, size: int) -> Parcel:
    """`is_frame` is false in the slot between two episodes. `version` is that of the weights."""
    space, slots = agent.senses.space, (length, size)
    return Parcel(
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
    def __init__(self, agent: Agent, world: World, seed: int) -> None:
        self._agent, self._world, self._luck = agent, world, np.random.default_rng(seed)
        self._sight = world.reset(seed)
        self._has_ended: Array = np.zeros(world.size, bool)

    def fill(self, unroll: Parcel, version: int) -> None:
        agent, sight = self._agent, self._sight
        unroll["version"][0] = version
        for time in range(len(unroll["rewards"])):
            unroll["observations"][time] = sight.observations
            unroll["outputs"][time] = outputs = agent.outputs(sight)
            unroll["draws"][time] = draws = agent.head.draw(outputs, self._luck)
            unroll["is_frame"][time] = ~self._has_ended
            sight, rewards, terminated, truncated = self._world.step(agent.head.decode(draws))
            unroll["rewards"][time], unroll["terminated"][time] = rewards, terminated
            self._has_ended = terminated | truncated
        unroll["observations"][-1], self._sight = sight.observations, sight


def play_once(agent: Agent, world: World, seed: int) -> Array:
    """The return of each environment's first episode. Later ones would favour the short."""
    luck, sight = np.random.default_rng(seed), world.reset(seed)
    returns, is_playing = np.zeros(world.size), np.ones(world.size, bool)
    for _ in range(LONGEST_TEST):
        sight, rewards, terminated, truncated = world.step(agent.actions(sight, luck))
        returns += rewards * is_playing
        is_playing &= ~(terminated | truncated)
        if not is_playing.any():
            break
    return returns
