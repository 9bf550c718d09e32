"""The trial function that the agent recipes share: play, learn and test, on any number of ranks."""

import contextlib
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch._dynamo  # noqa: F401 (the first optimizer would import it, and slow the first trial)

from rungway.trainers.common.spec import WorkerSpec, from_json
from rungway.trainers.data.cache import DataCache
from rungway.trainers.kinds.function import RunningTrial
from rungway.trainers.kinds.loading import resolve
from rungway.trainers.recipes.agents.acting import Actor, ArrayBuffer, blank_unroll, play_once
from rungway.trainers.recipes.agents.agent import Agent
from rungway.trainers.recipes.agents.central import CentralInference, EnvironmentServer
from rungway.trainers.recipes.agents.environments import (
    GymEnvironments,
    Steppable,
    VectorEnvironment,
    is_function,
)
from rungway.trainers.recipes.agents.exchange import ActorExchange
from rungway.trainers.recipes.agents.learner import AgentParams, Learner
from rungway.trainers.recipes.agents.options import AgentOptions
from rungway.trainers.recipes.supervised.optimization import rate_factor


def _seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0]) >> 2


class AgentSetup(ABC):
    """A trial's agent and environments, and what a recipe does with them in its own way."""

    agent_class: ClassVar[type[Agent]] = Agent
    settings_class: ClassVar[type[AgentParams]]

    def __init__(
        self, recipe: AgentOptions, trial: RunningTrial, cleanup: contextlib.ExitStack
    ) -> None:
        self._recipe, self._trial, self._cleanup = recipe, trial, cleanup
        self.settings = self.settings_class.of(trial.params)
        self._tests = self.open(1 if trial.rank else recipe.episodes, is_test=True)
        self.agent = self._agent(trial.params)

    @abstractmethod
    def learner(self) -> Learner:
        """Build the learner, and track what it has besides the model and the optimizer."""

    def blank(self, envs: int) -> ArrayBuffer:
        return blank_unroll(self.agent, self.settings.unroll, envs)

    def actor(self, envs: Steppable, seed: int, first: int, total: int) -> Actor:
        """Build an actor, whose environments begin at `first` among the trial's `total`."""
        return Actor(self.agent, envs, seed)

    def open(self, size: int, is_test: bool = False) -> VectorEnvironment:
        return self._cleanup.enter_context(contextlib.closing(self._make_envs(size, is_test)))

    def test(self, step: int, seed: int) -> float:
        """Test the agent, and return the mean return."""
        return float(play_once(self.agent, self._tests, seed).mean())

    def _make_envs(self, size: int, is_test: bool) -> VectorEnvironment:
        return GymEnvironments(self._recipe.env, self._trial.params, size)

    def _agent(self, params: Mapping[str, Any]) -> Agent:
        spaces = self._tests.observation_space, self._tests.action_space
        return self.agent_class(*spaces, params, self._recipe.policy, device=self._trial.device)


class AgentTrainer(ABC):
    def __init__(self, spec: WorkerSpec, cache: DataCache) -> None:
        self._recipe = recipe = from_json(AgentOptions, spec.trial.recipe)
        # Import the user's functions now, so that a mistake fails the experiment at once.
        for name in (recipe.env, recipe.game, recipe.policy):
            if is_function(name):
                resolve(name)

    @abstractmethod
    def _setup(self, trial: RunningTrial, cleanup: contextlib.ExitStack) -> AgentSetup: ...

    def __call__(self, trial: RunningTrial) -> None:
        with contextlib.ExitStack() as cleanup:
            setup = self._setup(trial, cleanup)
            training = _Training(trial, setup, self._recipe)
            for step in trial.steps():
                metrics = training.train(step)
                if trial.rank == 0:
                    # All trials are tested from the same starts, which makes them easier to rank.
                    trial.report(
                        {"return": setup.test(step, _seed(trial.data_seed, step))} | metrics
                    )


class _Training:
    """Environments cannot be saved, so each job's first step starts new ones with a new seed."""

    def __init__(self, trial: RunningTrial, setup: AgentSetup, recipe: AgentOptions) -> None:
        self._trial, self._setup, self._frames_a_step = trial, setup, recipe.frames
        self._learner = setup.learner()
        self._rate = self._learner.optimizer.param_groups[0]["lr"]
        self._progress = {"frames": 0, "surplus": 0}
        trial.track(
            model=setup.agent.model, optimizer=self._learner.optimizer, progress=self._progress
        )
        self._step = 0
        self._unroll = setup.blank(setup.settings.envs)
        self._is_central = recipe.central_inference and trial.world_size > 1
        self._actor: Actor | None = None
        self._server: EnvironmentServer | None = None
        self._central: CentralInference | None = None
        self._exchange = (
            ActorExchange(setup.agent.model, self._unroll) if trial.world_size > 1 else None
        )
        if self._exchange:
            self._exchange.share(self._learner.version)

    def train(self, step: int) -> dict[str, float]:
        trial, learner, progress = self._trial, self._learner, self._progress
        began, before = time.perf_counter(), progress["frames"]
        self._step = step
        progress["surplus"] -= self._frames_a_step
        if self._exchange is None:
            self._take_turns()
        else:
            if self._is_central:
                self._infer_centrally()
            elif trial.rank:
                self._exchange.act(self._own_actor())
            else:
                self._exchange.serve(learner, self._wants_more)
            self._exchange.share(learner.version)
        rate = (progress["frames"] - before) / (time.perf_counter() - began)
        metrics = learner.take_means() | {"frames": progress["frames"], "frames_per_second": rate}
        return metrics | ({trial.spec.metric: math.nan} if learner.has_diverged else {})

    def _take_turns(self) -> None:
        goes_on = True
        while goes_on:
            self._own_actor().fill(self._unroll, self._learner.version)
            goes_on = self._wants_more(self._unroll)
            self._learner.learn(self._unroll)

    def _infer_centrally(self) -> None:
        setup, envs = self._setup, self._setup.settings.envs
        if self._trial.rank:
            self._server = self._server or EnvironmentServer(
                setup.agent, setup.open(envs), self._own_seed()
            )
            self._server.serve()
            return

        def new_actor(remote: Steppable) -> Actor:
            return setup.actor(remote, self._own_seed(), 0, remote.size)

        self._central = self._central or CentralInference(
            setup.agent, self._learner, setup.blank, envs, new_actor
        )
        self._central.train(self._wants_more)

    def _wants_more(self, unroll: ArrayBuffer) -> bool:
        """Count an unroll's frames and set the rate. A step's surplus is taken off the next."""
        trial, step, progress = self._trial, self._step, self._progress
        for name in progress:
            progress[name] += int(unroll["is_frame"].sum())
        done = step + min(progress["surplus"] / self._frames_a_step, 0)
        factor = rate_factor(trial.params, trial.max_steps, min(done, step - 1e-6), done)
        self._learner.optimizer.param_groups[0]["lr"] = self._rate * factor
        return done < step and not self._learner.has_diverged

    def _own_seed(self) -> int:
        return _seed(self._trial.seed, self._trial.number, self._trial.rank, self._step)

    def _own_actor(self) -> Actor:
        if self._actor is None:
            trial, envs = self._trial, self._setup.settings.envs
            place = max(trial.rank - 1, 0) * envs, max(trial.world_size - 1, 1) * envs
            self._actor = self._setup.actor(self._setup.open(envs), self._own_seed(), *place)
        return self._actor
