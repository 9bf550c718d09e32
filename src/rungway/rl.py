"""For using what the `impala` recipe trained. It needs the extra `rungway[rl]`."""

from rungway.trainers.rl.agent import Agent

__all__ = ["Agent"]
