"""The interface of a sampler."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from rungway.search.events import Event
from rungway.search.setup import Setup
from rungway.wire import Params


class Sampler(ABC):
    """Proposes the parameters of new trials.

    A proposal may depend only on the seed, the trial's number and the events observed, so that a
    restart does not change it.
    """

    is_instant = False
    """Whether `propose` is quick enough to run in a transaction. If not, it runs in a thread."""
    works_ahead = False
    """Whether to ask for a proposal as soon as the previous trial opens, so that no worker waits.

    The proposal then misses the results that arrive in between. Otherwise the sampler is asked
    when a worker is free.
    """

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    def observe(self, event: Event) -> None:  # noqa: B027 (some samplers need no history)
        """Update the state with the next event of the search."""

    @abstractmethod
    def propose(self, number: int) -> Iterable[Params]:
        """Return candidate configurations for trial `number`, best first.

        The trial gets the first one that is allowed and untried, or else a random one.
        """
