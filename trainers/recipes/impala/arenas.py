"""Where a trial's agent trains and is tested: alone in an environment, or against a league."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from rungway.trainers.kinds.function import RunningTrial
from rungway.trainers.recipes.impala.acting import play_once
from rungway.trainers.recipes.impala.agent import Agent
from rungway.trainers.recipes.impala.games import Games
from rungway.trainers.recipes.impala.learning import Settings
from rungway.trainers.recipes.impala.worlds import Environments, World
from rungway.trial import Opponent


class Arena:
    def __init__(
        self, recipe: Mapping[str, Any], trial: RunningTrial, cleanup: contextlib.ExitStack
    ) -> None:
        self._recipe, self._trial, self._cleanup = recipe, trial, cleanup
        self._tests = self.open(1 if trial.rank else recipe["episodes"], is_test=True)
        self.agent = self._agent(trial.params)

    def open(self, size: int, is_test: bool = False) -> World:
        return self._cleanup.enter_context(contextlib.closing(self._world(size, is_test)))

    def _world(self, size: int, is_test: bool) -> World:
        return Environments(self._recipe["env"], self._trial.params, size)

    def _agent(self, params: Mapping[str, Any]) -> Agent:
        spaces = self._tests.observation_space, self._tests.action_space
        return Agent(*spaces, params, self._recipe["policy"], device=self._trial.device)

    def test(self, step: int, seed: int) -> float:
        """The mean return."""
        return float(play_once(self.agent, self._tests, seed).mean())


class GameArena(Arena):
    """Only the test that ends an interval is rated, as its weights are the snapshot's."""

    def __init__(
        self, recipe: Mapping[str, Any], trial: RunningTrial, cleanup: contextlib.ExitStack
    ) -> None:
        self._rivals: dict[Opponent, Agent] = {}
        super().__init__(recipe, trial, cleanup)

    def _world(self, size: int, is_test: bool) -> World:
        params = self._trial.params
        blunders = 0 if is_test else Settings.of(params).blunders
        return Games(self._recipe["game"], params, size, self._drawn, not is_test, blunders)

    def _drawn(self) -> Agent:
        opponent = self._trial.opponent()
        return self._rival(opponent) if opponent else self.agent

    def _rival(self, opponent: Opponent) -> Agent:
        if opponent not in self._rivals:
            self._rivals = {o: a for o, a in self._rivals.items() if o in self._trial.opponents}
            self._rivals[opponent] = self._agent(opponent.params)
            opponent.load(model=self._rivals[opponent].model)
        return self._rivals[opponent]

    def test(self, step: int, seed: int) -> float:
        trial, games = self._trial, self._tests
        assert isinstance(games, Games)
        if step < trial.stop_step or not trial.opponents:
            return super().test(step, seed)
        mean = 0.0
        for at, opponent in enumerate(trial.opponents):
            games.rivals = functools.partial(self._rival, opponent)
            mean += opponent.share * super().test(step, seed + at)
            losses, draws, wins = np.bincount(np.sign(games.leads).astype(int) + 1, minlength=3)
            trial.report_match(opponent, wins=wins, draws=draws, losses=losses)
        games.rivals = self._drawn
        return mean
