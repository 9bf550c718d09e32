"""The interface through which the service and the simulator drive a search."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rungway.search.events import (
    CodeChanged,
    Declared,
    Event,
    Extended,
    Opened,
    Played,
    Promoted,
    Result,
    Retried,
    Stopped,
    StoredEvent,
    Terminated,
)
from rungway.search.samplers.proposer import Proposal, Proposer
from rungway.search.schedulers.base import Move
from rungway.wire import EarlyRungs, Metrics, Params


@dataclass(frozen=True, slots=True)
class OpenTrial:
    """A decision to open a new trial. `Search.open` turns it into an event.

    If `needs_proposal` is true, the caller first gets the parameters from the proposer. Otherwise
    the trial is a clone or a repeat, and the search supplies them.
    """

    trial: int
    stop_step: int
    needs_proposal: bool = True
    parent: int | None = None
    start_step: int = 0


Decision = OpenTrial | Promoted | Stopped
TrialStep = tuple[int, int]  # a trial and a step


class WeightedOpponent(NamedTuple):
    """A snapshot that a trial plays against, with its share of the trial's games."""

    snapshot_id: TrialStep
    params: Params
    share: float


class Search(ABC):
    """A state machine that observes events and decides what to train next.

    Its state comes from the events that it observes, so it can be rebuilt from them at any point. A
    decision takes effect only when the caller passes it back as an event.
    """

    proposer: Proposer
    underway: dict[int, int]
    """The stop step of each trial whose job is queued or running."""
    opened: int
    """How many trials have opened, which is also the number of the next one."""

    @abstractmethod
    def observe(self, event: Event) -> None:
        """Update the state with the next event."""

    @abstractmethod
    def decide(self, seconds_left: float = math.inf) -> Decision | None:
        """Return what a free worker should do next, or None if there is nothing to do now.

        The search is over when this returns None and no trial is underway. A `Stopped` decision
        needs no worker: observe it, and call this again.
        """

    def open(self, decision: OpenTrial, proposal: Proposal | None) -> Opened:
        """Turn a decision to open a trial into its event, with the trial's parameters."""
        assert proposal
        params, origin = proposal
        return Opened(decision.trial, params, decision.stop_step, origin, None, decision.start_step)

    @abstractmethod
    def verdict(self, result: Result) -> Move | None:
        """Return the move that follows at once from the result just observed, if there is one."""

    @abstractmethod
    def standings(self) -> Iterator[tuple[int, str | None]]:
        """Yield each waiting trial, with a description of its rank."""

    @abstractmethod
    def closed_by(self, seconds_left: float = math.inf) -> str | None:
        """Return the limit that keeps new configurations from opening, or None."""

    @abstractmethod
    def room_for_trials(self, seconds_left: float = math.inf) -> float:
        """Return an upper bound on the number of trials that could open now."""

    @abstractmethod
    def exhaust_space(self) -> None:
        """Record that the proposer has no untried configuration left."""

    @property
    @abstractmethod
    def status(self) -> "SearchStatus":
        """The counts and faults that tell the caller how the search is going."""

    @property
    def donors(self) -> set[TrialStep]:
        """The checkpoints to keep, because a trial may still start from them or play them."""
        return set()

    def opponents(self, trial: int) -> list[WeightedOpponent]:
        """Return the snapshots that a trial plays in its current job. Only a league has any."""
        return []

    def observe_matches(self, played: Played) -> None:  # noqa: B027 (only a league has opponents)
        """Record the matches that a trial reported."""

    def derive_metrics(self, trial: int, step: int) -> Mapping[TrialStep, Metrics]:
        """Return the derived metrics, such as ratings, given a new result of `trial` at `step`.

        A new result can change the metrics of earlier ones, so those are returned too.
        """
        return {}

    def derive_ahead(self, trial: int, step: int, played: Sequence[Played]) -> Callable[[], None]:
        """Return work that any thread may do, and that makes `derive_metrics` quick.

        `played` are the matches that are still to be observed before that call.
        """
        return lambda: None

    def observe_stored(self, event: StoredEvent) -> None:
        """Observe an event of any kind. A stored history must first go through `revised`."""
        if isinstance(event, Played):
            self.observe_matches(event)
        elif isinstance(event, Terminated):
            self.observe(event.as_result())
        elif isinstance(event, Retried | CodeChanged):
            self.status.forgive_failures()
        elif not isinstance(event, Extended | Declared):
            self.observe(event)

    def owed_decision(self) -> Decision | None:
        """Return a decision that follows from an earlier one, whatever the limits, or None."""
        return None

    @abstractmethod
    def first_stop(self, start_step: int) -> int:
        """Return the stop step for the next trial to open, if it starts at this step."""

    @property
    def members(self) -> set[int]:
        """The trials that are now members of the population, if there is one."""
        return set()


@dataclass
class SearchStatus:
    """How a search is going. The counts are of trials or, under `repeats`, of configurations."""

    decides_on_arrival: bool
    """Whether a verdict can keep a trial running on its worker. If so, jobs are not batched."""
    completed: int = 0
    failures_in_a_row: int = 0
    faults_in_a_row: int = 0
    """Those of the failures that were not for lack of a GPU's memory."""
    has_too_many_failures: bool = False
    """Whether so many trials failed in a row that the experiment should fail."""
    space_is_exhausted: bool = False
    has_timed_out: bool = False
    """Whether `limits.timeout` has passed. The caller keeps the clock, and sets this."""
    step_seconds: float = 0
    """The median duration of recent steps; 0 until a step has been timed."""
    fault: str | None = None
    """Why the whole search cannot continue, such as an error in a plugin."""
    early_rungs: EarlyRungs | None = None
    """How well ASHA's early rungs predict the next ones, once that is known."""

    def forgive_failures(self) -> None:
        """Count failures afresh, as the user has dealt with their cause."""
        self.failures_in_a_row = self.faults_in_a_row = 0
        self.has_too_many_failures, self.fault = False, None
