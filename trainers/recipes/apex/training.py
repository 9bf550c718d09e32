"""Ape-X (Horgan et al.), written as an ordinary function trial."""

import contextlib
import functools

import numpy as np

from rungway.trainers.checkpoints.tracking import Handle
from rungway.trainers.kinds.function import RunningTrial
from rungway.trainers.recipes.agents.acting import Actor, ArrayBuffer, blank_unroll
from rungway.trainers.recipes.agents.actions import ILLEGAL, Array
from rungway.trainers.recipes.agents.environments import Steppable
from rungway.trainers.recipes.agents.training import AgentSetup, AgentTrainer
from rungway.trainers.recipes.apex.agent import QAgent
from rungway.trainers.recipes.apex.learning import ApexParams, QLearner


def exploration_rates(settings: ApexParams, total: int) -> Array:
    """Return each environment's chance of a random action. They fall geometrically."""
    rates: Array = settings.epsilon ** (1 + settings.epsilon_alpha * np.linspace(0, 1, total))
    return rates


def epsilon_greedy(rates: Array, values: Array, rng: np.random.Generator) -> Array:
    is_random = rng.random((len(values), 1)) < rates[:, None]
    lots = np.where(values == ILLEGAL, -1, rng.random(values.shape))
    return np.asarray(np.where(is_random, lots, values).argmax(1)[:, None])


class _Setup(AgentSetup):
    agent_class = QAgent
    settings_class = ApexParams
    settings: ApexParams

    def learner(self) -> QLearner:
        trial = self._trial
        learner = QLearner(self.agent, trial.params, (trial.seed, trial.number))
        if trial.rank:  # An actor's replay memory stays empty, and so takes no room.
            trial.track(learner=Handle(dict, lambda state: None, is_shared=True))
            return learner
        trial.segments.source = learner.replay.segments
        restore = functools.partial(learner.restore, read_segment=trial.segments.read)
        trial.track(learner=Handle(learner.state, restore, is_shared=True))
        return learner

    def blank(self, envs: int) -> ArrayBuffer:
        return blank_unroll(self.agent, self.settings.unroll, envs, has_last_outputs=True)

    def actor(self, envs: Steppable, seed: int, first: int, total: int) -> Actor:
        rates = exploration_rates(self.settings, total)[first : first + envs.size]
        return Actor(self.agent, envs, seed, functools.partial(epsilon_greedy, rates))


class ApexTrainer(AgentTrainer):
    """The trial function of the apex recipe."""

    def _setup(self, trial: RunningTrial, cleanup: contextlib.ExitStack) -> AgentSetup:
        return _Setup(self._recipe, trial, cleanup)
