"""The history of a search. Folding these events, in order, rebuilds all of its state."""

from dataclasses import dataclass
from typing import Literal

from rungway.common.protocol import Match
from rungway.wire import Metrics, Params


@dataclass(frozen=True, slots=True)
class Opened:
    """A new trial is to train from `start_step` up to `stop_step`. A clone has a `parent`."""

    trial: int
    params: Params
    stop_step: int
    origin: str = ""
    parent: int | None = None
    start_step: int = 0


@dataclass(frozen=True, slots=True)
class Promoted:
    """A waiting trial is to train on, up to `stop_step`."""

    trial: int
    stop_step: int


@dataclass(frozen=True, slots=True)
class Stopped:
    """A waiting trial will never train again."""

    trial: int
    reason: str


@dataclass(frozen=True, slots=True)
class Result:
    """What came of a trial's job. Lost workers and interruptions are not results."""

    trial: int
    step: int
    outcome: Literal["reached", "completed", "diverged", "failed"]
    metrics: Metrics
    step_seconds: float | None = None
    is_saved: bool = False
    """Whether a checkpoint holds this very step."""
    cost: float = 0
    """Of all the trial's attempts so far."""
    overrun: int = 0
    """The steps that it trained past `step`, to get to a value."""

    @property
    def is_valid(self) -> bool:
        return self.outcome in ("reached", "completed")


@dataclass(frozen=True, slots=True)
class Recalled:
    """A configuration of an earlier experiment. These come first, and only samplers see them."""

    params: Params
    quantile: float
    """Where it stood there: near 0 for the winner, and 1 if it failed or diverged."""


@dataclass(frozen=True, slots=True)
class Played:
    """The matches of one step. Only a league sees them, and counts them at the trial's result."""

    trial: int
    step: int
    matches: list[Match]


TrialEvent = Opened | Promoted | Stopped | Result
Event = TrialEvent | Recalled
StoredEvent = Event | Played
