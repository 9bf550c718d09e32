from rungway.search.samplers.base import Sampler
from rungway.wire import Params


class RandomSampler(Sampler):
    """Leaves every trial to the random draw that stands behind all samplers."""

    is_instant = works_ahead = True

    def propose(self, number: int) -> list[Params]:
        return []
