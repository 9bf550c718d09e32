"""The `random` sampler."""

from rungway.search.samplers.base import Sampler
from rungway.wire import Params


class RandomSampler(Sampler):
    """Proposes nothing, so that the proposer falls back to a random configuration."""

    is_instant = works_ahead = True

    def propose(self, number: int) -> list[Params]:
        return []
