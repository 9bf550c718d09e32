"""Keeps the names of the classes in a pickled agent."""

from rungway.trainers.recipes.agents.agent import Agent, ObservationBatch, ObservationEncoder

Senses = ObservationEncoder
Sight = ObservationBatch

__all__ = ["Agent", "Senses", "Sight"]
