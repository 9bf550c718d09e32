"""For using what the `impala` recipe trained. It needs the extra `rungway[rl]`."""

from rungway.trainers.recipes.impala.agent import Agent

__all__ = ["Agent"]
