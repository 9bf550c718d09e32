"""A trial's agent with its training and test environments: alone, or against a league."""

import contextlib
import functools

import numpy as np

from rungway.trainers.kinds.function import RunningTrial
from rungway.trainers.recipes.agents.agent import Agent
from rungway.trainers.recipes.agents.environments import VectorEnvironment
from rungway.trainers.recipes.agents.options import AgentOptions
from rungway.trainers.recipes.agents.training import AgentSetup
from rungway.trainers.recipes.impala.games import Games
from rungway.trainers.recipes.impala.learning import ImpalaParams, VTraceLearner
from rungway.trial import Opponent


class EnvironmentSetup(AgentSetup):
    settings_class = ImpalaParams
    settings: ImpalaParams

    def learner(self) -> VTraceLearner:
        return VTraceLearner(self.agent, self._trial.params)


class GameSetup(EnvironmentSetup):
    """The setup for a two-player game.

    Only the test that ends an interval is rated, since its weights are the snapshot's.
    """

    def __init__(
        self, recipe: AgentOptions, trial: RunningTrial, cleanup: contextlib.ExitStack
    ) -> None:
        self._opponent_agents: dict[Opponent, Agent] = {}
        super().__init__(recipe, trial, cleanup)

    def _make_envs(self, size: int, is_test: bool) -> VectorEnvironment:
        params, blunders = self._trial.params, 0 if is_test else self.settings.blunders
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
