"""Rungway: hyperparameter search as a service. `Trial` is the public Python surface."""

from rungway.trial import Trial

__all__ = ["Trial"]
__version__ = "0.1.0"
