import random
from abc import ABC, abstractmethod
from collections.abc import Iterable

from rungway.search.events import TrialEvent
from rungway.search.seeds import derive_generator
from rungway.search.setup import Setup
from rungway.wire import Params


class Explorer(ABC):
    def __init__(self, setup: Setup, mutate: Iterable[str]) -> None:
        self.setup = setup
        self.mutate = sorted(set(mutate))

    def observe(self, event: TrialEvent) -> None:  # noqa: B027 (an explorer may need no history)
        """Take in the next event of the search."""

    @abstractmethod
    def changes(
        self, parent: int, step: int, params: Params, generator: random.Random
    ) -> Iterable[Params]:
        """Candidates for the new values of the `mutate` parameters, best first."""

    def explore(self, number: int, parent: int, step: int, params: Params) -> Params:
        """A clone's parameters: the first candidate that is allowed and differs from `params`."""
        generator = derive_generator(self.setup.seed, "explore", number)
        for change in self.changes(parent, step, params, generator):
            # The others are inherited even if the space has lost them: the weights depend on them.
            child = self.setup.space.draw(generator, params | change)
            if child != params and self.setup.space.allows(child):
                return child
        return params
