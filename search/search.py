"""What drives an experiment. The service and the simulator both go through this."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from rungway.search.events import Event, Opened, Played, Promoted, Result, Stopped
from rungway.search.samplers.proposer import Proposal, Proposer
from rungway.search.schedulers.base import Move
from rungway.wire import Metrics, Params


@dataclass(frozen=True, slots=True)
class Open:
    """Open trial `trial`. Unless it `needs_proposal`, the search has parameters for it."""

    trial: int
    stop_step: int
    needs_proposal: bool = True
    parent: int | None = None
    start_step: int = 0


Decision = Open | Promoted | Stopped
Point = tuple[int, int]  # a trial and a step


class OpponentPool(NamedTuple):
    point: Point
    params: Params
    share: float


class Search(ABC):
    """Only `observe` changes it, so it can be rebuilt from its events at any point."""

    proposer: Proposer
    underway: dict[int, int]
    """The trials that owe a result, each with its stop step."""
    opened: int

    @abstractmethod
    def observe(self, event: Event) -> None: ...

    @abstractmethod
    def decide(self, seconds_left: float = math.inf) -> Decision | None:
        """What a free worker does next. With nothing, and nothing underway, the search is over.

        A stop takes no worker: observe it, and ask again.
        """

    def open(self, decision: Open, proposal: Proposal | None) -> Opened:
        assert proposal
        params, origin = proposal
        return Opened(decision.trial, params, decision.stop_step, origin, None, decision.start_step)

    @abstractmethod
    def verdict(self, result: Result) -> Move | None:
        """What follows at once from a result that was just observed."""

    @abstractmethod
    def standings(self) -> Iterator[tuple[int, str | None]]:
        """The waiting trials, each with how it compares."""

    @abstractmethod
    def closed_by(self, seconds_left: float = math.inf) -> str | None:
        """What keeps new configurations from opening, if anything does."""

    @abstractmethod
    def room_for_trials(self, seconds_left: float = math.inf) -> float:
        """An upper bound on the trials that could open now."""

    @abstractmethod
    def exhaust_space(self) -> None:
        """Take note that the proposer has no configuration left."""

    @property
    @abstractmethod
    def tally(self) -> "SearchStatus": ...

    @property
    def donors(self) -> set[Point]:
        """The checkpoints that another trial may yet start from, or play against."""
        return set()

    def opponents(self, trial: int) -> list[OpponentPool]:
        """The `donors` that a trial which is underway may play."""
        return []

    def note_matches(self, played: Played) -> None:  # noqa: B027 (only a league has opponents)
        """As `observe`."""

    def appraise(self, trial: int, step: int) -> Mapping[Point, Metrics]:
        """The metrics that the search itself gives to results, if this trial now has one here."""
        return {}

    def take(self, event: Event | Played) -> None:
        """Any event of a stored history."""
        if isinstance(event, Played):
            self.note_matches(event)
        else:
            self.observe(event)

    @property
    def seated(self) -> set[int]:
        """The present members of a population."""
        return set()


@dataclass
class SearchStatus:
    """How a search is going. With repeats it counts configurations, and else trials."""

    decides_on_arrival: bool
    """Whether a verdict can keep a trial on its worker, so that jobs must not be batched."""
    completed: int = 0
    failures_in_a_row: int = 0
    only_fails: bool = False
    space_is_exhausted: bool = False
    step_seconds: float = 0
    """What a step has lately taken; 0 until one has been timed."""
    fault: str | None = None
    """Why it cannot go on, through no fault of any one trial."""
