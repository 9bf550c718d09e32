"""A trial's agent with its training and test environments: alone, or against a league."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from rungway.trainers.kinds.function import RunningTrial
from rungway.trainers.recipes.impala.acting import play_once
from rungway.trainers.recipes.impala.agent import Agent
from rungway.trainers.recipes.impala.environments import GymEnvironments, VectorEnvironment
from rungway.trainers.recipes.impala.games import Games
from rungway.trainers.recipes.impala.learning import ImpalaParams
from rungway.trainers.recipes.impala.options import ImpalaOptions
from rungway.trial import Opponent


class EnvironmentSetup:
    def __init__(
        self, recipe: ImpalaOptions, trial: RunningTrial, cleanup: contextlib.ExitStack
    ) -> None:
        self._recipe, self._trial, self._cleanup = recipe, trial, cleanup
        self._tests = self.open(1 if trial.rank else recipe.episodes, is_test=True)
        self.agent = self._agent(trial.params)

    def open(self, size: int, is_test: bool = False) -> VectorEnvironment:
        return self._cleanup.enter_context(contextlib.closing(self._make_envs(size, is_test)))

    def _make_envs(self, size: int, is_test: bool) -> VectorEnvironment:
        return GymEnvironments(self._recipe.env, self._trial.params, size)

    def _agent(self, params: Mapping[str, Any]) -> Agent:
        spaces = self._tests.observation_space, self._tests.action_space
        return Agent(*spaces, params, self._recipe.policy, device=self._trial.device)

    def test(self, step: int, seed: int) -> float:
        """Test the agent, and return the mean return."""
        return float(play_once(self.agent, self._tests, seed).mean())


class GameSetup(EnvironmentSetup):
    """The setup for a two-player game.

    Only the test that ends an interval is rated, since its weights are the snapshot's.
    """

    def __init__(
        self, recipe: ImpalaOptions, trial: RunningTrial, cleanup: contextlib.ExitStack
    ) -> None:
        self._opponent_agents: dict[Opponent, Agent] = {}
        super().__init__(recipe, trial, cleanup)

    def _make_envs(self, size: int, is_test: bool) -> VectorEnvironment:
        params = self._trial.params
        blunders = 0 if is_test else ImpalaParams.of(params).blunders
        return Games(self._recipe.game, params, size, self._draw_opponent, not is_test, blunders)

    def _draw_opponent(self) -> Agent:
        opponent = self._trial.opponent()
        return self._agent_for(opponent) if opponent else self.agent

    def _agent_for(self, opponent: Opponent) -> Agent:
        if opponent not in self._opponent_agents:
            self._opponent_agents = {
                o: a for o, a in self._opponent_agents.items() if o in self._trial.opponents
            }
            self._opponent_agents[opponent] = self._agent(opponent.params)
            opponent.load(model=self._opponent_agents[opponent].model)
        return self._opponent_agents[opponent]

    def test(self, step: int, seed: int) -> float:
        trial, games = self._trial, self._tests
        assert isinstance(games, Games)
        if step < trial.stop_step or not trial.opponents:
            return super().test(step, seed)
        mean = 0.0
        for at, opponent in enumerate(trial.opponents):
            games.draw_opponent = functools.partial(self._agent_for, opponent)
            mean += opponent.share * super().test(step, seed + at)
            losses, draws, wins = np.bincount(np.sign(games.leads).astype(int) + 1, minlength=3)
            trial.report_match(opponent, wins=wins, draws=draws, losses=losses)
        games.draw_opponent = self._draw_opponent
        return mean
