"""The public classes and checks for writing your own sampler or scheduler.

docs/guides/plugins.md shows how to write one.
"""

from rungway.search.conformance import NonConformance, check_sampler, check_scheduler
from rungway.search.events import Event, Opened, Promoted, Recalled, Result, Stopped, TrialEvent
from rungway.search.samplers.base import Sampler
from rungway.search.schedulers.base import Move, Outlook, Scheduler
from rungway.search.setup import Setup

__all__ = [
    "Event",
    "Move",
    "NonConformance",
    "Opened",
    "Outlook",
    "Promoted",
    "Recalled",
    "Result",
    "Sampler",
    "Scheduler",
    "Setup",
    "Stopped",
    "TrialEvent",
    "check_sampler",
    "check_scheduler",
]
