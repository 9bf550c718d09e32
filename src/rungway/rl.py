"""The agent that the `impala` recipe trains, for use in your code. Needs `rungway[rl]`."""

from rungway.trainers.recipes.impala.agent import Agent

__all__ = ["Agent"]
