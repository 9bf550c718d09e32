"""Keeps the names of the classes in a pickled agent."""

from rungway.trainers.recipes.impala.agent import Agent, Senses, Sight

__all__ = ["Agent", "Senses", "Sight"]
