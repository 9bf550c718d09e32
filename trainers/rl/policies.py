"""Keeps the names of the classes in a pickled agent."""

from rungway.trainers.recipes.agents.policies import Cnn, Mlp

__all__ = ["Cnn", "Mlp"]
