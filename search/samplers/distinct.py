import random

from rungway.search.events import Event
from rungway.search.samplers.base import Sampler
from rungway.search.samplers.grid import GridSampler
from rungway.search.seeds import derive_seed
from rungway.search.space import Space
from rungway.wire import Params

_REDRAWS = 50


class Distinct(Sampler):
    """Replaces a repeated proposal by a random one, or else by any that is left."""

    def __init__(self, inner: Sampler, space: Space, seed: int) -> None:
        self.name = inner.name
        self.learns = inner.learns
        self._inner = inner
        self._space = space
        self._seed = seed
        self._grid = GridSampler(space)

    def observe(self, event: Event) -> None:
        self._grid.observe(event)
        self._inner.observe(event)

    def propose(self, number: int) -> Params | None:
        params = self._inner.propose(number)
        if params is None or not self._grid.was_tried(params):
            return params
        generator = random.Random(derive_seed(self._seed, "redraw", number))
        for _ in range(_REDRAWS):
            if not self._grid.was_tried(params := self._space.draw(generator)):
                return params
        return self._grid.propose(number)
