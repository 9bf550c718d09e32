"""`warm_start`: what an earlier experiment passes on."""

import math
from collections.abc import Iterable

from rungway.search.events import Event, Recalled
from rungway.search.ordering import Ordering
from rungway.search.samplers.history import History


def recall(events: Iterable[Event], ordering: Ordering, most: int) -> list[Recalled]:
    """Its best configurations, and an even sample of the rest.

    They are passed on as ranks, so its metric, its scale and its budgets need not match.
    """
    history = History(ordering)
    for event in events:
        if not isinstance(event, Recalled):
            history.observe(event)
    reported = [trial for trial in history.records if trial not in history.unreported]
    sample = reported[:: math.ceil(len(reported) / (most * 3 // 4)) or 1]
    return [
        Recalled(history.records[trial].params, history.quantile(trial))
        for trial in sorted({*history.best(most // 4), *sample})
    ]
