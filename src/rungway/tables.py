"""The model that `data: table` trains, for use in your code. Needs `rungway[tables]`."""

from rungway.trainers.recipes.tables.predictor import Predictor

__all__ = ["Predictor"]
