"""The events of a search. Replaying them in order rebuilds all of its state.

The class names and their fields are stored in the database, so they cannot be renamed.
"""

from dataclasses import dataclass
from typing import Any, Literal

from rungway.common.protocol import Match
from rungway.wire import Metrics, Params


@dataclass(frozen=True, slots=True)
class Opened:
    """A new trial was created, to train from `start_step` to `stop_step`.

    `origin` says where its parameters came from, such as a sampler's name. A clone starts from the
    checkpoint of its `parent`.
    """

    trial: int
    params: Params
    stop_step: int
    origin: str = ""
    parent: int | None = None
    start_step: int = 0


@dataclass(frozen=True, slots=True)
class Promoted:
    """A waiting trial was chosen to continue up to `stop_step`."""

    trial: int
    stop_step: int


@dataclass(frozen=True, slots=True)
class Stopped:
    """A waiting trial was stopped, and will never train again."""

    trial: int
    reason: str


@dataclass(frozen=True, slots=True)
class Result:
    """A trial's job ended. A worker failure or an interruption produces no result.

    The outcome is "reached" if the trial got to the job's stop step and now waits, and "completed"
    if it has finished training.
    """

    trial: int
    step: int
    outcome: Literal["reached", "completed", "diverged", "failed"]
    metrics: Metrics
    step_seconds: float | None = None
    is_saved: bool = False
    """Whether a checkpoint was saved at exactly this step."""
    cost: float = 0
    """The total cost of the trial's attempts so far."""
    overrun: int = 0
    """How many steps the trial trained past `step` before it reported a value."""
    is_too_large: bool = False
    """Whether it failed because it cannot fit in its GPU's memory."""

    @property
    def is_valid(self) -> bool:
        """Whether the metrics can be ranked: the trial neither failed nor diverged."""
        return self.outcome in ("reached", "completed")


@dataclass(frozen=True, slots=True)
class Recalled:
    """A configuration from an earlier experiment, passed on by `warm_start`.

    These events come before all others, and only samplers see them.
    """

    params: Params
    quantile: float
    """Its rank in that experiment: near 0 for the best, and 1 if it failed or diverged."""


@dataclass(frozen=True, slots=True)
class Played:
    """A trial reported its matches for one step.

    Only a league sees these events. It counts the matches when the trial's result arrives.
    """

    trial: int
    step: int
    matches: list[Match]


@dataclass(frozen=True, slots=True)
class Terminated:
    """A user stopped a trial that was underway, at `step`. It will never train again."""

    trial: int
    step: int
    reason: str
    cost: float = 0

    def as_result(self) -> Result:
        """Return what the search sees: a trial that ranks last, but is no fault of the code."""
        return Result(self.trial, self.step, "diverged", {}, cost=self.cost)


@dataclass(frozen=True, slots=True)
class Retried:
    """A user had a failed trial run again. It goes on from `step`."""

    trial: int
    step: int


@dataclass(frozen=True, slots=True)
class Extended:
    """A user raised `max_steps`. The `trials` that had trained to the old one now wait there."""

    max_steps: int
    trials: list[int]
    unsaved: list[int]
    """Those of them whose checkpoint has been deleted since."""


@dataclass(frozen=True, slots=True)
class CodeChanged:
    """A user replaced the code. Later jobs run this `version`."""

    version: int


@dataclass(frozen=True, slots=True)
class Declared:
    """A trial used a parameter that was new to the space, or that went beyond its range."""

    trial: int
    name: str
    parameter: dict[str, Any]
    """The entry of the space from now on."""


@dataclass(frozen=True, slots=True)
class Suggested:
    """An objective said which parameters it has used so far. Only samplers see this."""

    trial: int
    params: Params


TrialEvent = Opened | Promoted | Stopped | Result
Event = TrialEvent | Recalled | Suggested
StoredEvent = Event | Played | Terminated | Retried | Extended | CodeChanged | Declared

MANUAL = "manual"
"""The origin of a trial that a user added."""
