"""Selects the configurations that an earlier experiment passes on under `warm_start`."""

import heapq
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable

from rungway.search.events import Opened, Recalled, StoredEvent, Suggested, TrialEvent
from rungway.search.ranking.finalists import FINAL, HOLDOUT
from rungway.search.ranking.ordering import Ordering
from rungway.search.samplers.history import History


def recall(
    events: Iterable[StoredEvent], ordering: Ordering, repeats: int, limit: int
) -> list[Recalled]:
    """Return up to `limit` configurations: the best, and an even sample of them all.

    They are passed on with their quantiles, so the two experiments need not have the same metric,
    scale or steps.
    """
    history = History(ordering)
    for event in events:
        is_repeated = isinstance(event, Opened) and event.origin in (FINAL, HOLDOUT)
        if isinstance(event, TrialEvent | Suggested) and not is_repeated:
            history.observe(event)
    quantiles: dict[int, list[float]] = defaultdict(list)  # by each configuration's first trial
    for trial in sorted(history.records.keys() - history.unreported):
        quantiles[trial - trial % repeats].append(history.quantile(trial))
    means = {first: statistics.fmean(own) for first, own in quantiles.items()}
    best = heapq.nsmallest(limit // 4, means, key=means.__getitem__)
    sample = list(means)[:: math.ceil(len(means) / (limit * 3 // 4)) or 1]
    return [Recalled(history.records[n].params, means[n]) for n in sorted({*best, *sample})]
