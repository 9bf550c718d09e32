"""What a kind of data may add to a trial, once it has been fitted to the training rows."""

from collections.abc import Callable
from typing import Any

from rungway.trainers.kinds.function import RunningTrial
from rungway.wire import Params

OfOutputs = Callable[[Any, Any], Any]
"""A function of the outputs and the targets."""


class Preprocessing:
    """This base class serves data that is used as it comes."""

    def track(self, trial: RunningTrial) -> None:
        """Add to the trial's checkpoints what the model needs beside it."""

    def for_model(self, params: Params) -> Params:
        """Return what the user's model function gets."""
        return params

    def loss(self, given: OfOutputs | None) -> OfOutputs:
        """Return the loss to train with. `given` is None if the spec leaves it to the data."""
        assert given
        return given

    def in_targets_units(self, function: OfOutputs) -> OfOutputs:
        """Return a function that calls this one with outputs and targets as the user has them."""
        return function

    @property
    def loss_unit(self) -> float:
        """What a loss of 1 is in the units of the user's targets."""
        return 1
