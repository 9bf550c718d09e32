"""Keeps the names of the classes in a pickled agent."""

from rungway.trainers.recipes.agents.actions import Head, _Choices, _Normal

__all__ = ["Head", "_Choices", "_Normal"]
