"""Turns a stored history into the one that a search observes, after users have steered it.

A retry takes a failure back, and an extension takes the end of a training back. Replaying the
history as if those had never happened needs nothing new of a scheduler or a sampler.
"""

from collections.abc import Iterable
from dataclasses import replace

from rungway.search.events import Extended, Result, Retried, Stopped, StoredEvent


def revised(events: Iterable[StoredEvent], repeats: int, is_population: bool) -> list[StoredEvent]:
    """Return the events to replay. A population keeps its failures, as it has replaced them."""
    history: list[StoredEvent | None] = []
    endings: dict[int, int] = {}  # the position of each trial's latest result or stop
    for event in events:
        if isinstance(event, Result | Stopped):
            endings[event.trial] = len(history)
        elif isinstance(event, Retried) and not is_population:
            first = event.trial - event.trial % repeats
            for trial in range(first, first + repeats):
                at = endings.get(trial)
                # A trial's other repeats were stopped only because it failed.
                if at is not None and (trial == event.trial or isinstance(history[at], Stopped)):
                    history[at] = None
        elif isinstance(event, Extended):
            unsaved = set(event.unsaved)
            for trial in event.trials:
                result = history[endings[trial]]
                assert isinstance(result, Result)
                is_saved = result.is_saved and trial not in unsaved
                history[endings[trial]] = replace(result, outcome="reached", is_saved=is_saved)
        history.append(event)
    return [event for event in history if event is not None]
