"""The agents that the `impala` and `apex` recipes train, for your code. Needs `rungway[rl]`."""

from rungway.trainers.recipes.agents.agent import Agent
from rungway.trainers.recipes.apex.agent import QAgent

__all__ = ["Agent", "QAgent"]
