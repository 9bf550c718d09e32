"""The base class of the samplers that learn from results."""

from rungway.search.events import Event
from rungway.search.samplers.base import Sampler
from rungway.search.samplers.history import History
from rungway.search.setup import Setup


class ModelBasedSampler(Sampler):
    """A sampler that records the events in a `History`, to fit its model to."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._history = History(setup.ordering)

    def observe(self, event: Event) -> None:
        self._history.observe(event)
