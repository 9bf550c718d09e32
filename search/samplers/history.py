"""What the trials so far say about their configurations, on one scale whatever their budgets."""

import itertools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import NormalDist

from rungway.search.events import Event, Opened, Promoted, Recalled, Result
from rungway.search.ranking.ordering import Ordering
from rungway.search.ranking.ranks import Ranks, SortedRanks
from rungway.wire import Params

_NORMAL = NormalDist()

RECALLED_STEP = 0
"""Where the configurations of earlier experiments are ranked: below every budget of this one."""


@dataclass(slots=True)
class Observation:
    params: Params
    first_stop: int
    stop: int
    step: int | None = None  # of its last result
    key: float = math.inf  # there; infinite if it failed or diverged


class History:
    """A value is only ever compared with the values at its own step.

    Trials have their numbers, and recalled configurations negative ones. Clones are left out, as
    their results are not those of one configuration.
    """

    def __init__(self, ordering: Ordering) -> None:
        self.records: dict[int, Observation] = {}
        self.at_step: dict[int, Ranks] = defaultdict(ordering.ranks)
        self.at_step[RECALLED_STEP] = SortedRanks()
        self.unreported: set[int] = set()
        """The running trials that have no result yet."""
        self._ordering = ordering
        self._valid: set[int] = set()
        self._arrivals: Counter[tuple[int, int]] = Counter()  # by first stop and step

    def __len__(self) -> int:
        """How many configurations have a valid result."""
        return len(self._valid)

    @property
    def reported(self) -> int:
        """How many have any result, failures included."""
        return len(self.records) - len(self.unreported)

    def observe(self, event: Event) -> None:
        if isinstance(event, Recalled):
            number = -1 - len(self.records)
            self.records[number] = Observation(event.params, RECALLED_STEP, RECALLED_STEP)
            self._rank(number, event.quantile if event.quantile < 1 else math.inf)
        elif isinstance(event, Opened) and event.parent is None:
            self.records[event.trial] = Observation(event.params, event.stop_step, event.stop_step)
            self.unreported.add(event.trial)
        elif isinstance(event, Promoted) and event.trial in self.records:
            self.records[event.trial].stop = event.stop_step
        elif isinstance(event, Result) and event.trial in self.records:
            self.unreported.discard(event.trial)
            self._rank(
                event.trial, self._ordering.key(event.metrics) if event.is_valid else math.inf
            )

    def _rank(self, trial: int, key: float) -> None:
        record = self.records[trial]
        # One that ended early keeps its last value, up to where it was heading.
        record.step, record.key = record.stop, key
        self.at_step[record.step].add((key, trial))
        self._arrivals[record.first_stop, record.step] += 1
        (self._valid.add if key < math.inf else self._valid.discard)(trial)

    def quantile(self, trial: int) -> float:
        """The share of trials that are better. It is 1 for one that failed or has no result.

        Its rank at its last step is scaled by how few of those that began with it got so far.
        """
        record = self.records[trial]
        if record.step is None or record.key == math.inf:
            return 1.0
        if record.step == RECALLED_STEP:
            return record.key
        peers = self.at_step[record.step]
        # Equal values share a rank: a plateau must not look like a slope.
        rank = peers.midrank((record.key, trial))
        began = self._arrivals[record.first_stop, record.first_stop]
        return rank / len(peers) * self._arrivals[record.first_stop, record.step] / began

    def score(self, trial: int) -> float:
        """The quantile on a normal scale, which spreads out the best as a regression needs."""
        return _NORMAL.inv_cdf(min(self.quantile(trial), 1 - 0.5 / self.reported))

    def best(self, count: int) -> list[int]:
        """Of the leaders of each step, those with the lowest quantiles."""
        leaders = {
            trial
            for peers in self.at_step.values()
            for _, trial in itertools.islice(peers, count)
            if trial in self._valid
        }
        return sorted(leaders, key=lambda trial: (self.quantile(trial), trial))[:count]

    def window(self, best: int, latest: int) -> list[int]:
        """The best and the latest trials. A model that sees only these has a bounded cost."""
        return sorted({*self.best(best), *itertools.islice(reversed(self.records), latest)})
