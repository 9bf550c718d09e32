"""Keeps the names of the classes in a pickled agent."""

from rungway.trainers.recipes.impala.policies import Cnn, Mlp

__all__ = ["Cnn", "Mlp"]
