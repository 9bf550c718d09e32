"""Keeps the function that stored specs of `tune-collectives` name."""

from rungway.trainers.parallel.collectives.tuning import main

__all__ = ["main"]
