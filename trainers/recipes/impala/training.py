"""IMPALA (Espeholt et al.), written as an ordinary function trial."""

import contextlib
import math
import time

import numpy as np
import torch._dynamo  # noqa: F401 (the first optimizer would import it, and slow the first trial)

from rungway.trainers.common.spec import WorkerSpec, from_json
from rungway.trainers.data.cache import DataCache
from rungway.trainers.kinds.function import RunningTrial
from rungway.trainers.kinds.loading import resolve
from rungway.trainers.recipes.impala.acting import Actor, ArrayBuffer, blank_unroll
from rungway.trainers.recipes.impala.environments import is_function
from rungway.trainers.recipes.impala.exchange import ActorExchange
from rungway.trainers.recipes.impala.learning import ImpalaParams, Learner
from rungway.trainers.recipes.impala.options import ImpalaOptions
from rungway.trainers.recipes.impala.setups import EnvironmentSetup, GameSetup
from rungway.trainers.recipes.supervised.optimization import rate_factor


def _seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0]) >> 2


class ImpalaTrainer:
    """The trial function of the impala recipe."""

    def __init__(self, spec: WorkerSpec, cache: DataCache) -> None:
        self._recipe = recipe = from_json(ImpalaOptions, spec.trial.recipe)
        # Import the user's functions now, so that a mistake fails the experiment at once.
        for name in (recipe.env, recipe.game, recipe.policy):
            if is_function(name):
                resolve(name)

    def __call__(self, trial: RunningTrial) -> None:
        with contextlib.ExitStack() as cleanup:
            setup = (GameSetup if self._recipe.game else EnvironmentSetup)(
                self._recipe, trial, cleanup
            )
            training = _Training(trial, setup, self._recipe.frames)
            for step in trial.steps():
                metrics = training.train(step)
                if trial.rank == 0:
                    # All trials are tested from the same starts, which makes them easier to rank.
                    trial.report(
                        {"return": setup.test(step, _seed(trial.data_seed, step))} | metrics
                    )


class _Training:
    def __init__(self, trial: RunningTrial, setup: EnvironmentSetup, frames: int) -> None:
        self._trial, self._setup, self._frames_a_step = trial, setup, frames
        self._settings = ImpalaParams.of(trial.params)
        self._learner = Learner(setup.agent, trial.params)
        self._rate = self._learner.optimizer.param_groups[0]["lr"]
        self._progress = {"frames": 0, "surplus": 0}
        trial.track(
            model=setup.agent.model, optimizer=self._learner.optimizer, progress=self._progress
        )
        self._unroll = blank_unroll(setup.agent, self._settings.unroll, self._settings.envs)
        self._actor: Actor | None = None
        self._exchange = (
            ActorExchange(setup.agent.model, self._unroll) if trial.world_size > 1 else None
        )
        if self._exchange:
            self._exchange.share(0)

    def train(self, step: int) -> dict[str, float]:
        trial, learner = self._trial, self._learner
        exchange, progress = self._exchange, self._progress
        began, before = time.perf_counter(), progress["frames"]
        progress["surplus"] -= self._frames_a_step

        def wants_more(unroll: ArrayBuffer) -> bool:
            """Count an unroll's frames and set the rate.

            A step's surplus is taken off the next step.
            """
            for name in progress:
                progress[name] += int(unroll["is_frame"].sum())
            done = step + min(progress["surplus"] / self._frames_a_step, 0)
            factor = rate_factor(trial.params, trial.max_steps, min(done, step - 1e-6), done)
            learner.optimizer.param_groups[0]["lr"] = self._rate * factor
            return done < step and not learner.has_diverged

        if exchange is None:
            goes_on = True
            while goes_on:
                self._actor_at(step).fill(self._unroll, learner.version)
                goes_on = wants_more(self._unroll)
                learner.learn(self._unroll)
        else:
            if trial.rank:
                exchange.act(self._actor_at(step))
            else:
                exchange.serve(learner, wants_more)
            exchange.share(learner.version)
        rate = (progress["frames"] - before) / (time.perf_counter() - began)
        metrics = learner.take_means() | {"frames": progress["frames"], "frames_per_second": rate}
        return metrics | ({trial.spec.metric: math.nan} if learner.has_diverged else {})

    def _actor_at(self, step: int) -> Actor:
        """Return the actor, creating it on first use.

        Environments cannot be saved, so a resumed trial or a clone starts new ones with a new seed.
        """
        if self._actor is None:
            trial, envs = self._trial, self._setup.open(self._settings.envs)
            seed = _seed(trial.seed, trial.number, trial.rank, step)
            self._actor = Actor(self._setup.agent, envs, seed)
        return self._actor
