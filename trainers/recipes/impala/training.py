"""IMPALA (Espeholt et al.), written as an ordinary function trial."""

import contextlib
import math
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch._dynamo  # noqa: F401 (the first optimizer would import it, and slow the first trial)

from rungway.trainers.kinds.function import RunningTrial
from rungway.trainers.kinds.loading import resolve
from rungway.trainers.recipes.impala.acting import Actor, Parcel, blank_unroll
from rungway.trainers.recipes.impala.arenas import Arena, GameArena
from rungway.trainers.recipes.impala.learning import Learner, Settings
from rungway.trainers.recipes.impala.relay import Relay
from rungway.trainers.recipes.impala.worlds import is_function
from rungway.trainers.recipes.supervised.optimization import rate_factor


def _seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0]) >> 2


class Impala:
    def __init__(self, recipe: Mapping[str, Any]) -> None:
        self._recipe = recipe
        for key in ("env", "game", "policy"):  # So that a slip fails the experiment at once.
            if is_function(recipe.get(key, "")):
                resolve(recipe[key])

    def __call__(self, trial: RunningTrial) -> None:
        with contextlib.ExitStack() as cleanup:
            arena = (GameArena if "game" in self._recipe else Arena)(self._recipe, trial, cleanup)
            training = _Training(trial, arena, self._recipe["frames"])
            for step in trial.steps():
                metrics = training.train(step)
                if trial.rank == 0:
                    # All trials are tested from the same starts, which makes them easier to rank.
                    trial.report(
                        {"return": arena.test(step, _seed(trial.data_seed, step))} | metrics
                    )


class _Training:
    def __init__(self, trial: RunningTrial, arena: Arena, frames: int) -> None:
        self._trial, self._arena, self._frames_a_step = trial, arena, frames
        self._settings = Settings.of(trial.params)
        self._learner = Learner(arena.agent, trial.params)
        self._rate = self._learner.optimizer.param_groups[0]["lr"]
        self._progress = {"frames": 0, "surplus": 0}
        trial.track(
            model=arena.agent.model, optimizer=self._learner.optimizer, progress=self._progress
        )
        self._unroll = blank_unroll(arena.agent, self._settings.unroll, self._settings.envs)
        self._actor: Actor | None = None
        self._relay = Relay(arena.agent.model, self._unroll) if trial.world_size > 1 else None
        if self._relay:
            self._relay.share(0)

    def train(self, step: int) -> dict[str, float]:
        trial, learner, relay, progress = self._trial, self._learner, self._relay, self._progress
        began, before = time.perf_counter(), progress["frames"]
        progress["surplus"] -= self._frames_a_step

        def wants_more(unroll: Parcel) -> bool:
            """What a step plays too much, the next plays less."""
            for name in progress:
                progress[name] += int(unroll["is_frame"].sum())
            done = step + min(progress["surplus"] / self._frames_a_step, 0)
            factor = rate_factor(trial.params, trial.max_steps, min(done, step - 1e-6), done)
            learner.optimizer.param_groups[0]["lr"] = self._rate * factor
            return done < step and not learner.has_diverged

        if relay is None:
            goes_on = True
            while goes_on:
                self._acting(step).fill(self._unroll, learner.version)
                goes_on = wants_more(self._unroll)
                learner.learn(self._unroll)
        else:
            if trial.rank:
                relay.act(self._acting(step))
            else:
                relay.serve(learner, wants_more)
            relay.share(learner.version)
        rate = (progress["frames"] - before) / (time.perf_counter() - began)
        metrics = learner.take_means() | {"frames": progress["frames"], "frames_per_second": rate}
        return metrics | ({trial.spec["metric"]: math.nan} if learner.has_diverged else {})

    def _acting(self, step: int) -> Actor:
        """Environments cannot be saved, so a resume or a clone starts new ones, with a new seed."""
        if self._actor is None:
            trial, world = self._trial, self._arena.open(self._settings.envs)
            seed = _seed(trial.seed, trial.number, trial.rank, step)
            self._actor = Actor(self._arena.agent, world, seed)
        return self._actor
