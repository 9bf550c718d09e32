from abc import ABC, abstractmethod
from collections.abc import Iterable

from rungway.search.events import Event
from rungway.search.setup import Setup
from rungway.wire import Params


class Sampler(ABC):
    """Its answers depend only on the seed, the trial's number and the events observed."""

    is_instant = False
    """Whether it fits no model. All others run in a thread, beside the service's transactions."""
    works_ahead = False
    """Whether it is asked as soon as the trial before has opened, so that no worker waits for it.

    It then misses the results that come in between. Otherwise it is asked when a worker is free.
    """

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    def observe(self, event: Event) -> None:  # noqa: B027 (some samplers need no history)
        """Take in the next event of the search."""

    @abstractmethod
    def propose(self, number: int) -> Iterable[Params]:
        """Candidates for trial `number`, best first.

        The first that is allowed and untried runs. If there is none, a random one does.
        """
