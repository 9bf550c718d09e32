from abc import ABC, abstractmethod

from rungway.search.events import Event
from rungway.wire import Params


class Sampler(ABC):
    """A proposal depends only on the seed, the trial's number and the events observed."""

    name: str
    learns = False
    """Whether it fits a model. Such a sampler runs beside the service's transactions."""

    def observe(self, event: Event) -> None:  # noqa: B027 (most samplers need no history)
        """Take in the next event of the search."""

    @abstractmethod
    def propose(self, number: int) -> Params | None:
        """The parameters for trial `number`, or None when no configuration is left."""
