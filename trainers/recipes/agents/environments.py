"""Gymnasium's environments, stepped as a batch."""

import functools
import inspect
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import gymnasium
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate

from rungway.trainers.common.errors import LoadError
from rungway.trainers.kinds.loading import resolve
from rungway.trainers.recipes.agents.actions import Array
from rungway.trainers.recipes.agents.agent import ObservationBatch, ObservationEncoder


class Transition(NamedTuple):
    observed: ObservationBatch
    rewards: Array
    terminated: Array
    truncated: Array


class Steppable(Protocol):
    """A batch of environments.

    An episode's last step shows its last observation, and the next step only starts a new episode.
    """

    size: int

    def reset(self, seed: int) -> ObservationBatch: ...
    def step(self, actions: Array) -> Transition: ...


class VectorEnvironment(Steppable, Protocol):
    """A batch of environments in this process."""

    observation_space: gymnasium.Space[Any]
    action_space: gymnasium.Space[Any]

    def close(self) -> None: ...


def is_function(name: str) -> bool:
    """Whether a name is module:function. An id may have a colon too, as in module:Name-v0."""
    return bool(re.fullmatch(r"[\w.\-]+:[\w.]+", name))


def call_with(reference: str, params: Mapping[str, Any]) -> Any:
    function = resolve(reference)
    try:
        inspect.signature(function).bind(params)
    except TypeError:
        fix = "wrap it in a function that does, or give a registered id"
        raise LoadError(f"{reference} must take one argument, the parameters; {fix}") from None
    return function(params)


def _single(reference: str, params: Mapping[str, Any]) -> gymnasium.Env[Any, Any]:
    env = call_with(reference, params)
    if not isinstance(env, gymnasium.Env):
        raise TypeError(f"the recipe's env function returned {env!r:.60}, not one gymnasium.Env")
    return env


def _vector_env(name: str, params: Mapping[str, Any], size: int) -> VectorEnv[Any, Any, Any]:
    if is_function(name):
        return SyncVectorEnv([functools.partial(_single, name, params)] * size, copy=False)
    try:
        envs = gymnasium.make_vec(name, size)
    except (gymnasium.error.Error, ImportError) as error:
        raise LoadError(f"trial.recipe.env: {error}") from None
    if envs.metadata.get("autoreset_mode") == AutoresetMode.NEXT_STEP:
        return envs
    envs.close()
    return gymnasium.make_vec(name, size, "sync")


class GymEnvironments:
    def __init__(self, name: str, params: Mapping[str, Any], size: int) -> None:
        self._envs, self.size = _vector_env(name, params, size), size
        self.observation_space = self._envs.single_observation_space
        self.action_space = self._envs.single_action_space
        self._encoder = ObservationEncoder(self.observation_space)

    def _observed(self, observations: Any) -> ObservationBatch:
        if self._encoder.is_plain:
            return ObservationBatch(observations)
        return self._encoder.read(iterate(self._envs.observation_space, observations))

    def reset(self, seed: int) -> ObservationBatch:
        return self._observed(self._envs.reset(seed=seed)[0])

    def step(self, actions: Array) -> Transition:
        observations, rewards, terminated, truncated, _ = self._envs.step(actions)
        return Transition(self._observed(observations), rewards, terminated, truncated)

    def close(self) -> None:
        self._envs.close()
