"""The interface of the explore step, which is where PBT and PB2 differ."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterable

from rungway.search.events import TrialEvent
from rungway.search.seeds import derive_generator
from rungway.search.setup import Setup
from rungway.wire import Params


class Explorer(ABC):
    """Chooses a clone's parameters, starting from its parent's."""

    def __init__(self, setup: Setup, mutate: Iterable[str]) -> None:
        self.setup = setup
        self.mutate = sorted(set(mutate))

    def observe(self, event: TrialEvent) -> None:  # noqa: B027 (an explorer may need no history)
        """Update the state with the next event of the search."""

    @abstractmethod
    def candidates(
        self, parent: int, step: int, params: Params, generator: random.Random
    ) -> Iterable[Params]:
        """Return candidate values for the `mutate` parameters, best first."""

    def explore(self, number: int, parent: int, step: int, params: Params) -> Params:
        """Return the first allowed candidate that differs from `params`, or else `params`."""
        generator = derive_generator(self.setup.seed, "explore", number)
        for change in self.candidates(parent, step, params, generator):
            # Other values are inherited even if the space changed, as the weights depend on them.
            child = self.setup.space.draw(generator, params | change)
            if child != params and self.setup.space.allows(child):
                return child
        return params
