import random

from rungway.search.samplers.base import Sampler
from rungway.search.seeds import derive_seed
from rungway.search.space import Space
from rungway.wire import Params


class RandomSampler(Sampler):
    name = "random"

    def __init__(self, space: Space, seed: int) -> None:
        self._space = space
        self._seed = seed

    def propose(self, number: int) -> Params:
        return self._space.draw(random.Random(derive_seed(self._seed, "sample", number)))
