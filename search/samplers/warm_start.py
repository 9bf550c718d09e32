"""`warm_start`: what an earlier experiment passes on."""

import heapq
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable

from rungway.search.events import Recalled, StoredEvent, TrialEvent
from rungway.search.ranking.ordering import Ordering
from rungway.search.samplers.history import History


def recall(
    events: Iterable[StoredEvent], ordering: Ordering, repeats: int, most: int
) -> list[Recalled]:
    """Its best configurations, and an even sample of the rest.

    They are passed on as ranks, so its metric, its scale and its budgets need not match.
    """
    history = History(ordering)
    for event in events:
        if isinstance(event, TrialEvent):
            history.observe(event)
    quantiles: dict[int, list[float]] = defaultdict(list)  # under each configuration's first trial
    for trial in sorted(history.records.keys() - history.unreported):
        quantiles[trial - trial % repeats].append(history.quantile(trial))
    means = {first: statistics.fmean(own) for first, own in quantiles.items()}
    best = heapq.nsmallest(most // 4, means, key=means.__getitem__)
    sample = list(means)[:: math.ceil(len(means) / (most * 3 // 4)) or 1]
    return [Recalled(history.records[n].params, means[n]) for n in sorted({*best, *sample})]
