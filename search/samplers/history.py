"""The results that samplers learn from, on one scale however far each trial trained."""

import itertools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from statistics import NormalDist

from rungway.search.events import Event, Opened, Promoted, Recalled, Result, Suggested
from rungway.search.ranking.ordering import Ordering
from rungway.search.ranking.ranks import Ranks, SortedRanks
from rungway.wire import Params

_NORMAL = NormalDist()

RECALLED_STEP = 0
"""The step at which recalled configurations are ranked, below every step of this experiment."""


@dataclass(slots=True)
class TrialRecord:
    """A configuration, the stop steps of its first and latest jobs, and its last result."""

    params: Params
    first_stop: int
    stop: int
    step: int | None = None  # of its last result
    key: float = math.inf  # of its last result; infinite if it failed or diverged


class History:
    """Ranks each result among those at its own step, and turns the ranks into quantiles.

    Trials are indexed by their numbers, and recalled configurations by negative numbers. Clones are
    left out, because their results come from more than one configuration.
    """

    def __init__(self, ordering: Ordering) -> None:
        self.records: dict[int, TrialRecord] = {}
        self.at_step: dict[int, Ranks] = defaultdict(ordering.ranks)
        self.at_step[RECALLED_STEP] = SortedRanks()
        self.unreported: set[int] = set()
        """The running trials that have no result yet."""
        self._ordering = ordering
        self._valid: set[int] = set()
        self._arrivals: Counter[tuple[int, int]] = Counter()  # by first stop and step

    def __len__(self) -> int:
        """Return how many configurations have a valid result."""
        return len(self._valid)

    @property
    def reported(self) -> int:
        """How many configurations have any result, failures included."""
        return len(self.records) - len(self.unreported)

    def observe(self, event: Event) -> None:
        if isinstance(event, Recalled):
            number = -1 - len(self.records)
            self.records[number] = TrialRecord(event.params, RECALLED_STEP, RECALLED_STEP)
            self._rank(number, event.quantile if event.quantile < 1 else math.inf)
        elif isinstance(event, Opened) and event.parent is None:
            self.records[event.trial] = TrialRecord(event.params, event.stop_step, event.stop_step)
            self.unreported.add(event.trial)
        elif isinstance(event, Suggested) and event.trial in self.records:
            self.records[event.trial].params = event.params
        elif isinstance(event, Promoted) and event.trial in self.records:
            self.records[event.trial].stop = event.stop_step
        elif isinstance(event, Result) and event.trial in self.records:
            self.unreported.discard(event.trial)
            self._rank(
                event.trial, self._ordering.key(event.metrics) if event.is_valid else math.inf
            )

    def _rank(self, trial: int, key: float) -> None:
        record = self.records[trial]
        # A trial that ended early is ranked at its job's stop step, with its last value.
        record.step, record.key = record.stop, key
        self.at_step[record.step].add((key, trial))
        self._arrivals[record.first_stop, record.step] += 1
        (self._valid.add if key < math.inf else self._valid.discard)(trial)

    def quantile(self, trial: int) -> float:
        """Estimate the share of trials that are better. It is 1 if the trial has no valid result.

        This is the trial's relative rank at its last step, times the share of the trials with the
        same first stop that got that far.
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
        """Return the quantile on a normal scale, which spreads out the best trials for a model."""
        return _NORMAL.inv_cdf(min(self.quantile(trial), 1 - 0.5 / self.reported))

    def best(self, count: int) -> list[int]:
        """Return the `count` trials with the lowest quantiles, among the leaders of each step."""
        leaders = {
            trial
            for peers in self.at_step.values()
            for _, trial in itertools.islice(peers, count)
            if trial in self._valid
        }
        return sorted(leaders, key=lambda trial: (self.quantile(trial), trial))[:count]

    def window(self, best: int, latest: int) -> list[int]:
        """Return the best and the latest trials. Fitting only these bounds a model's cost."""
        return sorted({*self.best(best), *itertools.islice(reversed(self.records), latest)})
