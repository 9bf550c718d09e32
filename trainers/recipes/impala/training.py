"""IMPALA (Espeholt et al.), written as an ordinary function trial."""

import contextlib

from rungway.trainers.kinds.function import RunningTrial
from rungway.trainers.recipes.agents.training import AgentSetup, AgentTrainer
from rungway.trainers.recipes.impala.setups import EnvironmentSetup, GameSetup


class ImpalaTrainer(AgentTrainer):
    """The trial function of the impala recipe."""

    def _setup(self, trial: RunningTrial, cleanup: contextlib.ExitStack) -> AgentSetup:
        return (GameSetup if self._recipe.game else EnvironmentSetup)(self._recipe, trial, cleanup)
